"""A call like an earlier one skips the checks, and must behave as if it had not."""

import weakref

import pytest
import torch

from steerx import ops
from steerx.ops import backends
from tests.ops.cases import layouts, randn


def both(function, *args):
    """Call twice, the second time by replay, and compare each result with the definition's."""
    with backends.use_on_cpu(backends.PYTORCH):
        expected = function(*args)
    first, second = function(*args), function(*args)
    torch.testing.assert_close([first, second], [expected, expected])
    assert first.data_ptr() != second.data_ptr()


def test_new_contents_layouts_and_numbers_are_seen(cpu_kernels):
    for seed, bias in enumerate([0.5, 0.5, 1.5]):
        states, weight = randn(2, 3, 8, seed=seed), randn(8, seed=seed + 5)
        for view in states, states.half(), torch._neg_view(states), *layouts(states):
            both(ops.candidate_margins, view, weight, bias)
        both(ops.candidate_margins, states, torch._neg_view(weight), bias)
    for width in 50, 60, 70:
        both(lambda scores: ops.select_candidates(scores, 5).ids, randn(2, width)[:, :50])


def test_a_tensor_passed_twice_does_not_stand_for_two(cpu_kernels):
    scores = randn(2, 41)
    candidates = ops.select_candidates(scores, 3)
    for values in candidates.scores, randn(2, 3):
        both(ops.shift_logits, scores, candidates, values, 1.0, "center")


def test_a_tensor_that_changed_in_place_is_checked_again(cpu_kernels):
    states, weight = randn(2, 3, 8), randn(8)
    both(ops.candidate_margins, states, weight)
    weight.resize_(7)
    with pytest.raises(ValueError, match="weight must have shape"):
        ops.candidate_margins(states, weight)


def test_one_is_not_taken_for_true(cpu_kernels):
    scores = randn(2, 41)
    arguments = scores, ops.select_candidates(scores, 3), randn(2, 3), 1.0, "none"
    both(ops.shift_logits, *arguments, True)
    with pytest.raises(TypeError, match="invert"):
        ops.shift_logits(*arguments, 1)


def test_a_replay_keeps_no_argument_alive(cpu_kernels):
    states = randn(3, 5, 11)
    alive = weakref.ref(states)
    ops.candidate_margins(states, randn(11))
    del states
    assert alive() is None
