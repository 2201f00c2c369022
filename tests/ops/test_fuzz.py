"""The first cases of scripts/fuzz.py, and what longer runs have found."""

import pytest
import torch

from steerx import ops
from tests.ops.fuzzing import try_call


def test_spoiled_arguments_are_taken_or_plainly_refused(cpu_kernels):
    assert {try_call(seed) for seed in range(400)} == {True, False}


def test_findings():
    weight = torch.ones(2, 3)
    with pytest.raises(ValueError, match="capacity must be"):
        ops.sae_encode(weight.T, weight, capacity=2**31 - 1)
    latents = ops.sae_encode(weight.T, weight)
    with pytest.raises(TypeError, match=r"latents\.size"):
        ops.sae_decode(ops.Latents(latents.ids, latents.values, latents.counts, torch.ones(3)), weight.T)
    with pytest.raises(TypeError, match=r"latents\.ids must be a tensor"):
        torch.ops.steerx.sae_decode(None, latents.values, latents.counts, weight.T, None)
