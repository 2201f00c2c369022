import math
import pickle
import zlib
from statistics import fmean

import pytest
import torch

import steerx
from tests.evaluation.conftest import PROMPTS, make_control, oracle


@pytest.mark.parametrize(
    ("kind", "start", "budget"),
    [
        ("vector", 1.0, 0.3),
        ("vector", -500.0, 0.02),
        ("sasa", 1e4, 0.3),
        ("softmax", -1, 0.1),
        ("fudge", 4, 0.1),
    ],
)
def test_the_budget_is_met_on_fresh_prompts(model, tokenizer, kind, start, budget):
    control = make_control(kind, model, tokenizer).with_strength(start)
    options = {"max_new_tokens": 8, "chat": False}
    strength = steerx.calibrate(model, tokenizer, control, PROMPTS, budget, samples=96, **options)
    assert type(strength) is float and strength * start > 0 and control.strength == start

    fresh, steering = [f"{index} new" for index in range(24)], control.with_strength(strength)
    texts = steerx.complete(model, tokenizer, fresh, steering, seed=5, **options)
    assert fmean(kl for text in texts for kl in oracle(model, steering, text)[0]) == pytest.approx(
        budget, rel=0.15
    )


def test_a_budget_above_the_reach_of_the_candidates_is_reported(model, tokenizer):
    control = make_control("fudge", model, tokenizer)
    with pytest.raises(steerx.UnreachableBudgetError, match="a KL of 9 a token is unreachable") as caught:
        steerx.calibrate(model, tokenizer, control, PROMPTS, 9, max_new_tokens=4)
    assert 0.1 < pickle.loads(pickle.dumps(caught.value)).reached < math.log(8) + 1


@pytest.mark.parametrize(
    "control",
    [
        steerx.ValueGuidance(lambda step: torch.ones(step.candidate_ids.shape), top_k=2),  # it only truncates
        steerx.SteeringVector({0: torch.zeros(32)}),
    ],
)
def test_a_control_that_does_nothing_reaches_nothing(model, tokenizer, control):
    with pytest.raises(steerx.UnreachableBudgetError) as caught:
        steerx.calibrate(model, tokenizer, control, PROMPTS, max_new_tokens=3)
    assert caught.value.reached < 1e-5


def test_bad_arguments(model, tokenizer):
    sasa = make_control("sasa", model, tokenizer)
    for budget in (0, -1, math.nan):
        with pytest.raises(ValueError, match="kl must be"):
            steerx.calibrate(model, tokenizer, sasa, PROMPTS, budget)
    with pytest.raises(TypeError, match=r"steerx\.SASA\(model, probe\)"):
        steerx.calibrate(model, tokenizer, sasa.value.probe, PROMPTS)
    with pytest.raises(ValueError, match="leave out beams"):
        steerx.calibrate(model, tokenizer, sasa, PROMPTS, num_beams=2, max_new_tokens=2)


@pytest.mark.parametrize("budget", [0.1, 0.4])
def test_a_text_scorer_is_calibrated_on_few_of_its_candidates(model, tokenizer, budget):
    counts = []

    def chance(texts):
        counts.append(len(texts))
        return [(zlib.crc32(text.encode()) % 99 + 1) / 100 for text in texts]

    control = steerx.FUDGE(model, tokenizer, chance, returns="probability")
    options = {"max_new_tokens": 8, "chat": False}
    strength = steerx.calibrate(model, tokenizer, control, PROMPTS, budget, samples=96, **options)
    assert sum(counts) < 96 * 8 * 50 / 4
    exact = steerx.sweep(model, tokenizer, control, PROMPTS, [strength], kl_tokens=10**6, **options)
    assert exact[0].kl == pytest.approx(budget, rel=0.25)
