"""What users do with a model. Each use gives tensors, which must not depend on where the model is."""

from functools import partial

import torch

import steerx
from steerx.candidates.routes import route
from steerx.hf.identity import identify
from steerx.lens import logit_lens
from tests.helpers.models import WIDTH, tiny_model, tiny_tokenizer
from tests.helpers.oracle import prompts, random_probe
from tests.helpers.scorers import encoder
from tests.probe.helpers import NEGATIVES, POSITIVES
from tests.saelogits.planted import keep_all, random_sae

TOKENIZER = tiny_tokenizer()
TEXTS = TOKENIZER, POSITIVES, NEGATIVES
INPUTS, CONTINUATIONS = prompts(6, 3), prompts(3, 3, seed=1)["input_ids"]
DIRECTIONS = torch.randn(2, WIDTH, generator=torch.Generator().manual_seed(0))
VECTOR = steerx.SteeringVector(dict(enumerate(DIRECTIONS)), strength=0.5)
PROBE, CLASSIFIER, SAE = random_probe(), encoder(), random_sae(k=8)
ROUTES = {
    "drop-in": {},
    "decode": {"custom_generate": steerx.decode},
    "optimize": {"custom_generate": steerx.decode, "optimize": True},
}


def inputs(model):
    device = "cpu" if model.device.type == "meta" else model.device
    return {name: tensor.to(device) for name, tensor in INPUTS.items()}


def seed():
    """Rank 0's is one process's. The others differ, as they do in processes that nobody has seeded."""
    torch.manual_seed(torch.distributed.get_rank() if torch.distributed.is_initialized() else 0)


def sasa(model, **options):
    seed()
    output = model.generate(
        **inputs(model),
        logits_processor=[steerx.SASA(model, PROBE, top_k=5)],
        max_new_tokens=6,
        return_dict_in_generate=True,
        output_scores=True,
        **{"do_sample": True, **options},
    )
    return output.sequences, output.scores


def fudge(model):
    processor = steerx.FUDGE(model, TOKENIZER, CLASSIFIER, top_k=5)
    seed()
    return steerx.generate(
        model, **inputs(model), logits_processor=[processor], max_new_tokens=4, do_sample=True
    )


def vector(model, **options):
    seed()
    with VECTOR.apply(model, [1.0, -2.0], positions="response"):
        return model.generate(**inputs(model), max_new_tokens=6, do_sample=True, **options)


def logprobs(model):
    processors = [steerx.SASA(model, PROBE, top_k=5)]
    with VECTOR.apply(model):
        return steerx.logprobs(
            model,
            INPUTS["input_ids"],
            CONTINUATIONS,
            processors,
            attention_mask=INPUTS["attention_mask"],
        )


def fits(model):
    probe = steerx.Probe.fit(model, *TEXTS)
    directions = steerx.SteeringVector.fit(model, *TEXTS, layers="all").directions
    return probe.weight, probe.evaluate(model, *TEXTS).positive_scores, directions


def lens(model):
    top = logit_lens(model, TOKENIZER, DIRECTIONS)
    return top.ids, top.logits


def sae_logits(model):
    options = {"judge": keep_all, "top": 4, "min_output_score": 0}
    return steerx.sae_logits(model, TOKENIZER, SAE, *TEXTS[1:], "joy", **options).directions


def complete(model, **options):
    controls = [VECTOR, steerx.SASA(model, PROBE, top_k=5)]
    options = {"seed": 0, **options}
    texts = steerx.complete(
        model, TOKENIZER, POSITIVES[:3], controls, max_new_tokens=3, batch_size=1, **options
    )
    return [text.ids for text in texts]


def calibrate(model):
    return steerx.calibrate(model, TOKENIZER, VECTOR, POSITIVES, samples=2, max_new_tokens=2)


def sweep(model, **options):
    options = {"max_new_tokens": 3, "batch_size": 2, **options}
    control, scorer = steerx.SASA(model, PROBE, top_k=5), lambda texts: [*map(len, texts)]
    rows = steerx.sweep(model, TOKENIZER, control, POSITIVES[:3], [5], scorer, **options)
    return [(row.score, row.perplexity, row.kl) for row in rows]


def identity(model):
    """With equal fingerprints, each accepts what was fitted on the other."""
    with torch.device("cpu"):
        other = steerx.SteeringVector(
            VECTOR.directions, identify(tiny_model(model.config.model_type, seed=1))
        )
    try:
        other.check_model(model)
    except ValueError:
        return dict(identify(model).fingerprint)
    raise AssertionError("a vector for other weights was accepted")


USES = {
    **{f"sasa {name}": partial(sasa, **options) for name, options in ROUTES.items()},
    "sasa beams": partial(sasa, do_sample=False, num_beams=2),
    **{f"vector {name}": partial(vector, **options) for name, options in ROUTES.items()},
    "route": lambda model: route(model) == "shared",
    **{
        use.__name__: use
        for use in (fudge, logprobs, fits, lens, sae_logits, complete, calibrate, sweep, identity)
    },
}


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=2e-4, rtol=2e-4)
