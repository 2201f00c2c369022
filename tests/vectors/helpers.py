"""Steering by the book: a hook of our own on one unpadded text at a time, with no cache."""

from contextlib import contextmanager

import torch

from steerx import SteeringVector
from tests.helpers import oracle
from tests.helpers.models import EOS, WIDTH

POSITIONS = ["all", "prompt", "response"]


def random_vector(seed=0, blocks=(0,), width=WIDTH):
    generator = torch.Generator().manual_seed(seed)
    return SteeringVector({block: torch.randn(width, generator=generator) / 3 for block in blocks})


@contextmanager
def by_hand(model, vector, strength=1.0, positions="all", prompt_length=0):
    span = {"all": slice(None), "prompt": slice(prompt_length), "response": slice(prompt_length - 1, None)}

    def adding(direction):
        def hook(module, args, output):
            states = output[0] if isinstance(output, tuple) else output
            states[:, span[positions]] += strength * direction.to(states.device)

        return hook

    blocks = oracle.blocks_of(model)
    handles = [blocks[block].register_forward_hook(adding(d)) for block, d in vector.directions.items()]
    try:
        yield
    finally:
        for handle in handles:
            handle.remove()


def expected_scores(model, vector, strengths, positions, inputs, rows, *shifts):
    """The next token's scores for ``rows [n, T]``, which continue the prompts in turn."""
    repeats, scores = len(rows) // len(strengths), []
    for index, row in enumerate(rows):
        mask = inputs["attention_mask"][index // repeats]
        with by_hand(model, vector, strengths[index // repeats], positions, int(mask.sum())):
            scores.append(oracle.next_scores(model, oracle.unpadded(row, mask), *shifts))
    return torch.stack(scores)


def check_calls(model, vector, strengths, positions, inputs, spy, *shifts, ends=(EOS,), log=False):
    """What ``spy``'s processor returned equals the oracle's scores, in each unfinished row of each call."""
    assert spy.calls
    for rows, _, result in spy.calls:
        normalised = [lambda _, scores: scores.log_softmax(dim=0)] if log else []  # as beam search does
        expected = expected_scores(model, vector, strengths, positions, inputs, rows, *normalised, *shifts)
        live = ~torch.isin(rows[:, inputs["input_ids"].shape[1] :], torch.tensor(ends)).any(dim=1)
        torch.testing.assert_close(result[live], expected[live], atol=2e-4, rtol=1e-5)


def watcher():
    return oracle.Spy(lambda _, scores: scores)


@torch.no_grad()
def logits_of(model, inputs):
    return model(**inputs).logits
