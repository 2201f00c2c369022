"""control.when(probe), and the probe recipe that it is meant for."""

import random

import pytest
import torch

import steerx
from steerx.controls import describe
from tests.helpers.models import WIDTH, tiny_model, tiny_tokenizer
from tests.helpers.oracle import random_probe
from tests.helpers.outside import Favour

TOKENIZER = tiny_tokenizer()
GREEDY = {"max_new_tokens": 6, "do_sample": False}


def texts(count, word, seed):
    """Random letters, with ``word`` somewhere among them."""
    chance = random.Random(seed)
    parts = (
        ["".join(chance.choices("abcdefgh", k=chance.randint(3, 9))) for _ in "12"] for _ in range(count)
    )
    return [word.join(pair) for pair in parts]


ON, OFF = texts(3, "ZZZZZ", 2), texts(3, "", 3)
MIXED = [ON[0], OFF[0], OFF[1], ON[1]]


@pytest.fixture(scope="module")
def model():
    return tiny_model("llama", initializer_range=0.05)


@pytest.fixture(scope="module")
def topic(model):
    return steerx.Probe.fit(model, TOKENIZER, texts(60, "ZZZZZ", 0), texts(60, "", 1), recipe="topic")


@pytest.fixture(params=["vector", "sasa", "masked", "own"])
def control(request, model):
    if request.param == "vector":
        return steerx.SteeringVector({0: torch.linspace(-1, 1, WIDTH)}, strength=3)
    if request.param == "own":
        return Favour(torch.arange(64, 70), 9.0)
    return steerx.SASA(model, random_probe(), -300, 3, mask_non_candidates=request.param == "masked")


def write(model, prompts, control=None, **options):
    return [text.ids for text in steerx.complete(model, TOKENIZER, prompts, control, **{**GREEDY, **options})]


def test_a_topic_is_found_anywhere_in_a_text(model, topic):
    fresh = texts(30, "ZZZZZ", 4), texts(30, "", 5)
    on, off = (topic.score(model, TOKENIZER, some) for some in fresh)
    right = int((on >= 0.5).sum() + (off < 0.5).sum())
    assert right >= 57
    highest = [float(topic.watch(model, TOKENIZER, text)[1:].max()) for text in fresh[1]]
    assert off.tolist() == pytest.approx(highest, rel=1e-3, abs=1e-6)
    found = topic.evaluate(model, TOKENIZER, *fresh)
    assert found.accuracy == pytest.approx(right / 60)
    torch.testing.assert_close(topic.log_odds(found.negative_scores).sigmoid(), off, rtol=1e-3, atol=1e-6)


@pytest.mark.parametrize("options", [{}, {"chat": False}, {"num_beams": 2}])
def test_each_row_is_steered_or_plain_by_its_own_prompt(model, topic, control, options):
    plain, steered = write(model, MIXED, **options), write(model, MIXED, control, **options)
    assert plain[0] != steered[0] and plain[1:3] != steered[1:3]
    assert write(model, MIXED, control.when(topic), **options) == [steered[0], *plain[1:3], steered[3]]


def test_rows_that_are_left_alone_sample_what_the_plain_model_does(model, topic, control):
    options = {"do_sample": True, "seed": 3}
    assert write(model, MIXED, control.when(topic), **options)[1:3] == write(model, MIXED, **options)[1:3]


def test_a_conversation_is_gated_by_its_last_message(model, topic):
    control = Favour(torch.arange(64, 70), 9.0)
    talks = [
        [
            {"role": "user", "content": first},
            {"role": "assistant", "content": "ok"},
            {"role": "user", "content": last},
        ]
        for first, last in [(OFF[0], ON[0]), (ON[0], OFF[0])]
    ]
    assert write(model, talks, control.when(topic)) == write(model, talks[:1], control) + write(
        model, talks[1:]
    )


def test_it_is_saved_with_its_control(model, topic, control, tmp_path):
    gated = control.when(topic, 0.4).with_strength(control.strength * 2)
    gated.save(tmp_path)
    loaded = steerx.load(tmp_path, model)
    assert (loaded.strength, loaded.threshold, loaded.probe.peaks) == (control.strength * 2, 0.4, True)
    assert write(model, MIXED, loaded) == write(model, MIXED, gated) != write(model, MIXED)
    assert describe(tmp_path)["settings"]["gate"]["threshold"] == 0.4
    with pytest.raises(ValueError, match="their weights differ"):
        steerx.load(tmp_path, tiny_model("llama", seed=1))


def test_calibration_counts_only_the_prompts_that_are_steered(model, topic):
    control = Favour(torch.arange(64, 90))
    alone = steerx.calibrate(model, TOKENIZER, control, ON, 0.2, **GREEDY)
    gated = steerx.calibrate(model, TOKENIZER, control.when(topic), [*ON, *OFF, *OFF], 0.2, **GREEDY)
    assert gated == pytest.approx(alone, rel=0.1)


def test_bad_arguments(model, topic):
    control = Favour(torch.arange(3))
    with pytest.raises(ValueError, match="threshold is a probability"):
        control.when(topic, 2)
    with pytest.raises(ValueError, match="not calibrated"):
        control.when(random_probe())
    with pytest.raises(ValueError, match="needs input_ids"):
        steerx.generate(model, inputs_embeds=torch.zeros(1, 2, WIDTH), control=control.when(topic))
    with pytest.raises(ValueError, match="needs 3 different positives, got 2"):
        steerx.Probe.fit(model, TOKENIZER, ON[:2], OFF, recipe="topic")
