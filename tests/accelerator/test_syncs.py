"""Host syncs a token, and that no check was given up for them."""

import math
from functools import partial

import pytest

from tests.accelerator import syncs

SAMPLING = {"greedy": {}, "sampled": {"do_sample": True, "temperature": 0.7, "top_p": 0.9}}


def test_the_device_enforces_the_rules_and_counts(elsewhere):
    assert elsewhere(syncs.broken_rules) == (1, 4)


@pytest.mark.parametrize("sampling", SAMPLING)
@pytest.mark.parametrize(
    ("name", "route", "expected"),
    [
        ("sasa with outsiders", "steerx", 1),
        ("sasa by top-p", "steerx", 2),
        ("shortlist", "steerx", 1),
        ("head", "steerx", 1),
        ("vector", "steerx", 1),
        # transformers' loop adds its own one to these.
        ("sasa with outsiders", "transformers", 2),
        ("sasa by top-p", "transformers", 3),
        ("head", "transformers", 0),
        ("vector", "transformers", 0),
    ],
)
def test_syncs_a_token(elsewhere, name, route, expected, sampling):
    counts = elsewhere(partial(syncs.per_token, name, route, **SAMPLING[sampling]))
    assert (counts["syncs"], counts["uploads"]) == (expected, 0)


@pytest.mark.parametrize("do_sample", [False, True])
def test_lazy_scoring_waits_twice_and_once_a_round(elsewhere, do_sample):
    counts = elsewhere(partial(syncs.per_token, "rad", "steerx", do_sample=do_sample))
    assert counts["rounds"] > 0 and counts["syncs"] == pytest.approx(2 + counts["rounds"])


@pytest.mark.parametrize("name", [None, "sasa", "sasa by top-p", "shortlist", "head", "rad"])
@pytest.mark.parametrize(
    ("number", "do_sample", "words"),
    [(math.nan, False, "NaN"), (math.nan, True, "NaN"), (-math.inf, True, "all -inf")],
)
def test_bad_scores_are_refused_before_their_token_is_streamed(elsewhere, name, number, do_sample, words):
    message, streamed = elsewhere(syncs.spoiled, name, "steerx", number, do_sample)
    assert words in message and streamed == 1


def test_a_dropped_in_processor_raises_before_transformers_samples(elsewhere):
    message, streamed = elsewhere(syncs.spoiled, "sasa", "transformers", math.nan, True)
    assert "NaN" in message and streamed == 1


def test_bad_values_and_candidates(elsewhere):
    assert "NaN for a candidate" in elsewhere(syncs.bad_value, math.nan, None)
    assert "outside its bounds" in elsewhere(syncs.bad_value, 99.0, (0, 50))
    assert "candidate 299 is from another vocabulary" in elsewhere(syncs.wider_scores)


@pytest.mark.parametrize("options", [{}, {"do_sample": True}, {"num_beams": 2}])
def test_a_vector_that_overflows_stops_transformers_loop(elsewhere, options):
    message, forwards = elsewhere(partial(syncs.overflowing, **options))
    assert "lower the strength" in message and forwards <= 2


def test_layers_of_one_kind_share_the_sibling_mask(elsewhere):
    assert [elsewhere(syncs.masks_built, name) for name in ("llama", "gemma3")] == [1, 2]
