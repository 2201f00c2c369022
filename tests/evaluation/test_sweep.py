import json
import math
from statistics import fmean, stdev

import numpy as np
import pytest
import torch

import steerx
from steerx.evaluation.statistics import mean_interval
from tests.evaluation.conftest import PROMPTS, ends_in_letter, make_control, oracle, share_of_letters
from tests.helpers.models import tiny_model

OPTIONS = {"max_new_tokens": 6, "batch_size": 4, "eos_token_id": list(range(0, 256, 9))}


def check(row, model, control, texts, plain_prompts=None):
    measured = [
        oracle(model, control, text, plain_prompts and plain_prompts[at]) for at, text in enumerate(texts)
    ]
    assert [sample.text for sample in row.samples] == [text.text for text in texts]
    assert row.kl == pytest.approx(fmean(kl for kls, _ in measured for kl in kls), rel=1e-3, abs=1e-6)
    assert math.log(row.perplexity) == pytest.approx(fmean(s for _, each in measured for s in each), rel=1e-4)
    scores = share_of_letters([text.text for text in texts])
    reach = 2.5706 * stdev(scores) / math.sqrt(6)
    assert row.score == pytest.approx(fmean(scores))
    assert row.score_interval == pytest.approx(
        (max(row.score - reach, 0), min(row.score + reach, 1)), abs=1e-3
    )


@pytest.mark.parametrize("kind", ["vector", "sasa", "softmax", "fudge"])
def test_rows_equal_the_oracle(model, tokenizer, kind):
    control = make_control(kind, model, tokenizer)
    found = steerx.sweep(model, tokenizer, control, PROMPTS, [0, -4], share_of_letters, **OPTIONS)
    assert [row.strength for row in found] == [0, -4] and found.reference is None
    check(found[0], model, None, list(steerx.complete(model, tokenizer, PROMPTS, seed=0, **OPTIONS)))
    steering = control.with_strength(-4)
    if kind == "fudge":
        steering.trace = []  # scores every candidate, and so draws other random numbers
    check(
        found[1],
        model,
        steering,
        list(steerx.complete(model, tokenizer, PROMPTS, steering, seed=0, **OPTIONS)),
    )
    assert found[1].kl > 0.001 and found[1].tokens_per_second > 0


def test_the_prompted_reference_is_measured_against_the_bare_prompt(model, tokenizer):
    vector = make_control("vector", model, tokenizer).with_strength(2)
    found = steerx.sweep(
        model, tokenizer, vector, PROMPTS, scorer=share_of_letters, reference="Hi.", **OPTIONS
    )
    bare = [text.prompt_ids for text in steerx.complete(model, tokenizer, PROMPTS, seed=0, **OPTIONS)]
    texts = list(steerx.complete(model, tokenizer, PROMPTS, instruction="Hi.", seed=0, **OPTIONS))
    check(found.reference, model, None, texts, bare)
    assert [line.split()[0] for line in str(found).splitlines()] == ["strength", *"01234", "prompted"]
    assert json.loads(json.dumps(found.to_dict(), allow_nan=False))["rows"][4]["kl"] == found[4].kl


def test_lazy_scoring_is_kept_and_its_kl_is_measured_at_a_share_of_the_tokens(model, tokenizer):
    scored = []

    def classifier(texts):
        scored.extend(texts)
        return ends_in_letter(texts)

    fudge = steerx.FUDGE(model, tokenizer, classifier, returns="probability", top_k=30)
    options = {"strengths": [1], "samples": 8, "max_new_tokens": 12}
    whole = steerx.sweep(model, tokenizer, fudge, PROMPTS, kl_tokens=10**6, **options)[0]
    every = len(scored)
    part = steerx.sweep(model, tokenizer, fudge, PROMPTS, kl_tokens=100, **options)[0]
    assert len(scored) - every < every / 2
    assert part.kl == pytest.approx(whole.kl, rel=0.15)


def test_repetition_and_a_single_text(model, tokenizer):
    vector = make_control("vector", model, tokenizer)
    found = steerx.sweep(
        model, tokenizer, vector, "a", [0, 1e4], max_new_tokens=12, top_k=1, min_new_tokens=12
    )
    assert found[1].repetition == pytest.approx(0.9)  # one token twelve times: ten trigrams, one of them new
    assert (found[1].score, found[1].score_interval, found[1].perplexity_interval) == (None, None, None)
    assert "score" not in str(found)


@pytest.mark.parametrize("size", [2, 3, 6, 40])
def test_intervals_cover_the_mean_95_times_in_100(size):
    draws = np.random.default_rng(0).normal(3, 2, (3000, size))
    assert fmean(low <= 3 <= high for _, low, high in map(mean_interval, draws)) == pytest.approx(
        0.95, abs=0.012
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"strengths": []}, "at least one number"),
        ({"strengths": 3}, "list of numbers"),
        ({"strengths": [1, math.inf]}, "strengths must be finite"),
        ({"label": "joy"}, "label needs a scorer"),
        ({"scorer": lambda texts: [math.nan] * len(texts)}, "scorer gave NaN"),
    ],
)
def test_bad_arguments(model, tokenizer, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        steerx.sweep(
            model, tokenizer, make_control("vector", model, tokenizer), PROMPTS, **options, **OPTIONS
        )


def test_a_control_that_cannot_be_swept_says_what_to_do(model, tokenizer):
    vector = steerx.SteeringVector.fit(tiny_model("gpt2", seed=1), tokenizer, ["ab", "cd"], ["uv", "wx"])
    for measure in steerx.sweep, steerx.calibrate:
        with pytest.raises(ValueError, match=r"steerx.load\(path, model, allow_transfer=True\)"):
            measure(model, tokenizer, vector, PROMPTS)
    with pytest.raises(ValueError, match="the control's own is 0"):
        steerx.sweep(model, tokenizer, steerx.SteeringVector(vector.directions, strength=0), PROMPTS)


def test_a_controls_own_trace_is_left_alone(model, tokenizer):
    fudge = steerx.FUDGE(model, tokenizer, ends_in_letter, returns="probability", top_k=4, trace=[])
    assert steerx.sweep(model, tokenizer, fudge, PROMPTS, [1], kl_tokens=9, **OPTIONS)[0].kl > 0
    assert fudge.trace == []


@pytest.mark.cuda
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
@pytest.mark.parametrize("kind", ["vector", "sasa", "fudge"])
def test_a_gpu_measures_what_the_cpu_does(tokenizer, kind):
    def measure(device):
        model, options = tiny_model("gpt2").to(device), {**OPTIONS, "do_sample": False}
        control = make_control(kind, model, tokenizer)
        strength = steerx.calibrate(model, tokenizer, control, PROMPTS, 0.05, **options)
        (row,) = steerx.sweep(model, tokenizer, control, PROMPTS, [2], kl_tokens=12, **options)
        return strength, row.kl, row.perplexity

    assert measure("cuda") == pytest.approx(measure("cpu"), rel=0.02)
