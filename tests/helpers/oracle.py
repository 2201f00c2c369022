"""Steering by the book: one row and one candidate at a time, with no cache, no padding and no steerx code."""

import torch

from steerx import Probe
from steerx.hf.structure import Site
from tests.helpers.models import DEPTH, EOS, WIDTH


def random_probe(seed=0, site=None, normalize="softmax", width=WIDTH):
    weight = torch.randn(width, generator=torch.Generator().manual_seed(seed))
    return Probe(weight / weight.norm(), 0.25, site or Site("block_output", DEPTH - 1), normalize)


def prompts(*lengths, seed=0):
    """Random left-padded rows, as generate's arguments."""
    ids = torch.randint(EOS, (len(lengths), max(lengths)), generator=torch.Generator().manual_seed(seed))
    mask = (torch.arange(max(lengths)) >= max(lengths) - torch.tensor(lengths)[:, None]).long()
    return {"input_ids": ids.masked_fill(mask == 0, EOS), "attention_mask": mask}


def blocks_of(model):
    lists = (
        m for name, m in model.named_modules() if isinstance(m, torch.nn.ModuleList) and "vision" not in name
    )
    return next(lists)


@torch.no_grad()
def states(model, texts, site, **inputs):
    """The last state of each of ``texts [n, T]``."""
    if site.kind == "final_norm":
        return model.base_model(input_ids=texts, use_cache=False)[0][:, -1]
    seen = []

    def record(module, args, output):
        value = args[0] if site.kind == "block_input" else output
        seen.append((value[0] if isinstance(value, tuple) else value)[:, -1].clone())

    with blocks_of(model)[site.block].register_forward_hook(record):
        model(input_ids=texts, use_cache=False, **inputs)
    return seen[0]


def sasa(model, probe, beta=10.0, top_k=20, **inputs):
    """A function from one unpadded text and its scores to the steered scores."""

    def shift(text, scores):
        ids = scores.sort(descending=True, stable=True).indices[:top_k]
        ids = ids[scores[ids] > -torch.inf]
        texts = torch.cat([text.expand(len(ids), -1), ids[:, None]], dim=1)
        extra = {name: value.repeat_interleave(len(ids), dim=0) for name, value in inputs.items()}
        margins = states(model, texts, probe.site, **extra).float() @ probe.weight + probe.bias
        if probe.normalize == "softmax":
            return scores.index_add(0, ids, beta * margins.softmax(dim=0))
        return scores.index_add(0, ids, beta * (margins - scores[ids].softmax(dim=0) @ margins))

    return shift


@torch.no_grad()
def next_scores(model, text, *shifts):
    scores = model(input_ids=text[None], use_cache=False).logits[0, -1].float()
    for shift in shifts:
        scores = shift(text, scores)
    return scores


def unpadded(row, prompt_mask):
    return row[int(prompt_mask.argmax()) :]


def check_generation(model, inputs, output, *shifts, atol=1e-4):
    """Every step's scores, in every unfinished row, equal the oracle's."""
    start = inputs["input_ids"].shape[1]
    masks = inputs["attention_mask"].repeat_interleave(
        len(output.sequences) // len(inputs["input_ids"]), dim=0
    )
    assert len(output.scores) == output.sequences.shape[1] - start > 0
    for row, (sequence, mask) in enumerate(zip(output.sequences, masks, strict=True)):
        for step, scores in enumerate(output.scores):
            expected = next_scores(model, unpadded(sequence[: start + step], mask), *shifts)
            torch.testing.assert_close(scores[row], expected, atol=atol, rtol=1e-5)
            if sequence[start + step] == EOS:
                break


class Spy:
    """A processor that records what another one was given and what it returned."""

    def __init__(self, processor):
        self.processor, self.calls = processor, []

    def __call__(self, input_ids, scores):
        result = self.processor(input_ids, scores)
        self.calls.append((input_ids.clone(), scores.clone(), result.clone()))
        return result


def check_calls(spy, shift, masks):
    """Each call that a `Spy` saw equals the oracle."""
    for ids, scores, steered in spy.calls:
        for row, mask in enumerate(masks.repeat_interleave(len(ids) // len(masks), dim=0)):
            expected = shift(unpadded(ids[row], mask), scores[row])
            torch.testing.assert_close(steered[row], expected, atol=1e-4, rtol=1e-5)


class Forwards:
    """Records the [rows, tokens] of each forward through a model's first block."""

    def __init__(self, model):
        self.block, self.shapes = blocks_of(model)[0], []

    def __enter__(self):
        self.handle = self.block.register_forward_pre_hook(
            lambda _, args: self.shapes.append(args[0].shape[:2])
        )
        return self.shapes

    def __exit__(self, *error):
        self.handle.remove()


def untouched(model):
    """Whether steerx has left nothing on any module."""
    return not any(
        module._forward_hooks
        or module._forward_pre_hooks
        or {"_compiled_call_impl", "forward"} & vars(module).keys()
        for module in model.modules()
    )
