import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from steerx.ops import candidate_margins
from tests.ops.cases import DTYPES, NAN, dtypes, layouts, randn, seeded, seeds


def as_numpy(value):
    return value.cpu().double().numpy() if torch.is_tensor(value) else value or 0.0


def check(states, weight, bias=None, counts=None):
    result = candidate_margins(states, weight, bias, counts)
    expected = as_numpy(states) @ as_numpy(weight).T + as_numpy(bias)
    for row, count in enumerate([] if counts is None else counts.tolist()):
        expected[row, max(count, 0) :] = 0.0
    assert (result.shape, result.dtype, result.device) == (expected.shape, torch.float32, states.device)
    np.testing.assert_allclose(result.cpu(), expected, rtol=1e-5, atol=2e-6 * (1 + states.shape[2] ** 0.75))


@pytest.mark.parametrize("dtype", DTYPES)
def test_model_sizes(device, two_threads, dtype):
    states = randn(3, 21, 896).to(device, dtype)
    counts = torch.tensor([21, 0, 13], dtype=torch.int32, device=device)
    check(states, randn(896, seed=1).to(device), 0.5)
    check(states, randn(4, 896, seed=1).to(device, dtype), randn(4).to(device), counts)


@seeded
@given(
    batch=st.integers(0, 3),
    k=st.integers(0, 11),
    hidden=st.integers(0, 40) | st.integers(0, 600),
    probes=st.none() | st.integers(0, 30),
    dtype=dtypes,
    bias=st.sampled_from(["none", "number", "scalar", "each"]),
    counts=st.none() | st.lists(st.integers(-2, 13), min_size=3, max_size=3),
    seed=seeds,
)
def test_generated(device, batch, k, hidden, probes, dtype, bias, counts, seed):
    shape = () if probes is None else (probes,)
    biases = {"none": None, "number": -2, "scalar": randn().to(device), "each": randn(*shape).to(device)}
    states = randn(batch, k, hidden, seed=seed).to(device, dtype)
    counts = counts and torch.tensor(counts, dtype=torch.int32, device=device)[:batch]
    check(states, randn(*shape, hidden, seed=seed + 1).to(device), biases[bias], counts)


@pytest.mark.parametrize("dtype", DTYPES[1:])
def test_accumulates_in_float32(device, dtype):
    states = torch.full((1, 1, 4099), 32.0, dtype=dtype, device=device)
    with torch.autocast(device.type, torch.bfloat16):
        assert candidate_margins(states, torch.ones(4099, device=device)).item() == 32 * 4099


def test_unused_slots_may_hold_anything(device):
    states = randn(3, 4, 19)
    states[0, 2:] = states[1] = NAN
    check(states.to(device), randn(19).to(device), 1.0, torch.tensor([2, -(2**40), 2**32], device=device))


@pytest.mark.parametrize("dtype", DTYPES)
def test_layouts(device, dtype):
    states, weight = randn(2, 5, 64).to(device, dtype), randn(3, 64, seed=1).to(device)
    for states_view, weight_view in zip(layouts(states), layouts(weight), strict=True):
        check(states_view, weight)
        check(states, weight_view, randn(6).double().to(device)[::2])
