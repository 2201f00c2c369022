"""The public features, each as a function from a model to results that do not depend on its device."""

import copy
import tempfile
import warnings
from functools import cache, partial
from pathlib import Path
from queue import SimpleQueue

import torch
from torch.utils._pytree import tree_map_only

import steerx
from steerx.cli import main
from steerx.serving.engine import Engine
from steerx.serving.jobs import Job
from steerx.serving.sampling import Sampling
from tests.helpers import uses
from tests.helpers.device import DEVICE
from tests.helpers.heads import random_head
from tests.helpers.models import tiny_model
from tests.helpers.scorers import causal
from tests.helpers.uses import CLASSIFIER, PROBE, SAE, TEXTS, TOKENIZER, VECTOR, inputs

HEAD, REWARD = random_head(), causal()
PROMPTS = TEXTS[1][:3]


def beside(model, scorer):
    return copy.deepcopy(scorer[0]).to(model.device), scorer[1]


def _rad(model, scorer, **settings):
    return steerx.RAD(model, TOKENIZER, beside(model, scorer), "POSITIVE", **{"top_k": 4, **settings})


CONTROLS = {
    "sasa": lambda model: steerx.SASA(model, PROBE, 30.0, 5),
    "sasa with outsiders": lambda model: steerx.SASA(model, PROBE, -9.0, 2),
    "sasa by top-p": lambda model: steerx.SASA(model, PROBE, top_p=0.1),
    "sasa with betas": lambda model: steerx.SASA(model, PROBE, torch.tensor([0.0, 30.0]), 5),
    "shortlist": lambda model: steerx.SASA(model, PROBE, 30.0, shortlist=4),
    "two probes": lambda model: [steerx.SASA(model, PROBE, beta, 3) for beta in (-9.0, 5.0)],
    "head": lambda model: steerx.ValueHead(model, HEAD, 2.0),
    "rad": partial(_rad, scorer=CLASSIFIER),
    "rad on a cache": partial(_rad, scorer=REWARD),
    "fudge": lambda model: steerx.FUDGE(model, TOKENIZER, beside(model, CLASSIFIER), top_k=4),
    "args": lambda model: steerx.ARGS(model, TOKENIZER, lambda texts: [*map(len, texts)], top_k=4),
    "vector": lambda model: VECTOR,
    "cap": lambda model: VECTOR.with_options(mode="cap", threshold=-3.0, positions="response"),
    "projection": lambda model: VECTOR.with_options(mode="project_out", positions=[-1, 0, 7]),
    "answer only": lambda model: VECTOR.only("answer", TOKENIZER),
}


def write(model, name):
    """The first row ends early."""
    options = {**inputs(model), "control": CONTROLS[name](model), "max_new_tokens": 3}
    text = steerx.generate(model, **options)
    return text, steerx.generate(model, **options, eos_token_id=int(text[0, -3]))


def drop_in(model, name, **options):
    return model.generate(
        **inputs(model), logits_processor=[CONTROLS[name](model)], max_new_tokens=3, **options
    )


def gate(model):
    topic = steerx.Probe.fit(model, *TEXTS, recipe="topic")
    text = steerx.generate(model, **inputs(model), control=VECTOR.when(topic), max_new_tokens=2)
    return text, topic.score(model, TOKENIZER, PROMPTS), topic.watch(model, TOKENIZER, PROMPTS[0])


def prefix_scorer(model):
    return steerx.PrefixScorer.fit(model, *TEXTS)(PROMPTS), steerx.Scorer(beside(model, REWARD), 1)(PROMPTS)


def capped(model):
    return dict(VECTOR.capped(model, TOKENIZER, PROMPTS).threshold), len(VECTOR.top_tokens(model, TOKENIZER))


def latents(model):
    found = []
    for sae in (SAE, copy.deepcopy(SAE).to(model.device)):
        with steerx.add_latent(model, sae, 3, 2.0), steerx.clamp_latent(model, sae, 5, 1.0), torch.no_grad():
            found.append(model(**inputs(model)).logits[:, -1])
    return found


def saved(model):
    texts = []
    with tempfile.TemporaryDirectory() as folder:
        fitted = steerx.SASA(model, steerx.Probe.fit(model, *TEXTS)), steerx.SteeringVector.fit(model, *TEXTS)
        for index, control in enumerate([*fitted, CONTROLS["head"](model)]):
            control.save(path := Path(folder, str(index)))
            control = steerx.load(path, model, TOKENIZER)
            texts.append(steerx.generate(model, **inputs(model), control=control, max_new_tokens=2))
    return texts


def explained(model):
    (text,) = steerx.complete(model, TOKENIZER, PROMPTS[:1], max_new_tokens=2, do_sample=False)
    controls = [VECTOR, CONTROLS["sasa"](model), CONTROLS["head"](model), steerx.Probe.fit(model, *TEXTS)]
    return "<table" in steerx.report([steerx.explain(model, TOKENIZER, each, text) for each in controls])


def served(model):
    names, greedy = ["vector", "cap", "projection", "head", "sasa", "sasa", "rad"], Sampling(temperature=0)
    requests = [([CONTROLS[name](model)], greedy) for name in names] + [
        ([], Sampling(temperature=1.0, top_p=0.9, seed=0))
    ]
    queues = [SimpleQueue() for _ in requests]

    def text(queue):
        update = queue.get(timeout=60)
        if update.error:
            raise update.error
        return [*update.text.encode(), *([update.tokens] if update.is_last else text(queue))]

    with Engine(model, TOKENIZER) as engine:
        engine.submit([Job([5, 6, 7 + at], 3, queue.put, *requests[at]) for at, queue in enumerate(queues)])
        *texts, sampled = map(text, queues)
    return texts, sampled[-1]


def command_line(model):
    with tempfile.TemporaryDirectory() as folder, torch.device("cpu"):
        for part in (tiny_model("llama"), TOKENIZER):
            part.save_pretrained(folder)
        VECTOR.save(f"{folder}/vector")
        options = ["--model", folder, "--device", str(model.device), "--control", f"{folder}/vector"]
        assert not main(["generate", *options, "--tokens", "2", "Hello"])
    return True


def distilled(model):
    options = {"states": 100, "rank": 2, "max_new_tokens": 4, "batch_size": 32, "chat": False}
    head = steerx.distill(model, TOKENIZER, CONTROLS["head"](model), TEXTS[1], **options)
    return head.head.table, steerx.generate(model, **inputs(model), control=head, max_new_tokens=2)


def trained(model):
    return steerx.SteeringVector.from_instruction(
        model, TOKENIZER, "Shout.", max_new_tokens=2, steps=2
    ).directions


def swept(model, name):
    control, scorer = CONTROLS[name](model), beside(model, CLASSIFIER)
    rows = steerx.sweep(model, TOKENIZER, control, PROMPTS, [2], steerx.Scorer(scorer, 1), max_new_tokens=2)
    return [(row.score, row.perplexity, row.kl) for row in rows]


def calibrated(model):
    return steerx.calibrate(model, TOKENIZER, _rad(model, CLASSIFIER, top_k=8), PROMPTS, max_new_tokens=2)


def elicited(model):
    labels = iter([True] * 3 + [False] * 3)
    pairs = steerx.elicit(model, TOKENIZER, PROMPTS, "Yes.", "No.", lambda _: next(labels), max_new_tokens=2)
    return len(pairs.positives)


def chosen(model):
    return steerx.choose(model, *TEXTS, methods="diffmean", max_new_tokens=2, chat=False).control.directions


def exported(model):
    with tempfile.TemporaryDirectory() as folder:
        return steerx.export(model, TOKENIZER, VECTOR, Path(folder, "out")).format == "checkpoint"


_ALIKE = ("sasa beams", "route", "logprobs", "fits", "lens", "sae_logits")
_RANDOM = ("sasa drop-in", "sasa optimize", "vector drop-in", "complete", "calibrate", "sweep")
EXACT = {
    **{name: uses.USES[name] for name in _ALIKE},
    **{name: partial(write, name=name) for name in CONTROLS},
    **{f"{name}, dropped in": partial(drop_in, name=name) for name in ("sasa with outsiders", "head", "rad")},
    "beams on a reward model's cache": partial(drop_in, name="rad on a cache", num_beams=2),
    **{each.__name__: each for each in (gate, prefix_scorer, capped, latents, saved, explained, served)},
    "command line": command_line,
    "exported": exported,
}
# An accelerator draws other random numbers than the CPU does.
SAMPLED = {
    **{name: uses.USES[name] for name in _RANDOM},
    **{f"sweep of {name}": partial(swept, name=name) for name in ("vector", "head")},
    **{each.__name__: each for each in (distilled, trained, calibrated, elicited, chosen)},
}


@cache
def model_on(device, architecture="llama", default="cpu"):
    """One for each default device, so that what steerx does once for a model is done under both."""
    return tiny_model(architecture).to(device)


def results(name, architecture="llama", device=DEVICE, default="cpu"):
    """The feature's results, on the CPU. ``default`` is given to `torch.set_default_device`."""
    model = model_on(device, architecture, default)
    torch.set_default_device(None if default == "cpu" else default)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # a random model learns nothing, and is told so
            warnings.filterwarnings("error", ".*cannot use a cache")
            found = {**EXACT, **SAMPLED}[name](model)
    finally:
        torch.set_default_device(None)
    return tree_map_only(torch.Tensor, lambda tensor: tensor.detach().cpu().numpy(), found)
