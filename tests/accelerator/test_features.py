"""Every feature runs on a device that enforces CUDA's rules, and gives what it gives on the CPU."""

import pytest
import torch

from tests.accelerator.features import EXACT, SAMPLED, results
from tests.helpers.device import DEVICE
from tests.helpers.uses import assert_close


@pytest.mark.parametrize("name", EXACT)
def test_it_gives_the_cpus_results(elsewhere, name):
    expected = results(name, device="cpu")
    for default in ("cpu", DEVICE):
        assert_close(elsewhere(results, name, "llama", DEVICE, default), expected)


@pytest.mark.parametrize("name", SAMPLED)
def test_the_default_device_changes_no_sample(elsewhere, name):
    assert_close(*(elsewhere(results, name, "llama", DEVICE, default) for default in ("cpu", DEVICE)))


@pytest.mark.parametrize("architecture", ["gpt2_eager", "gemma3", "mixtral", "jamba"])
def test_other_architectures(elsewhere, architecture):
    name = "sasa with outsiders, dropped in"
    assert_close(elsewhere(results, name, architecture), results(name, architecture, "cpu"))


@pytest.mark.cuda
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
class TestOnCuda:
    @pytest.mark.parametrize("name", EXACT)
    def test_it_gives_the_cpus_results(self, name):
        assert_close(results(name, device="cuda"), results(name, device="cpu"))

    @pytest.mark.parametrize("name", SAMPLED)
    def test_the_default_device_changes_no_sample(self, name):
        assert_close(*(results(name, "llama", "cuda", default) for default in ("cpu", "cuda")))

    def test_a_mixture_of_experts(self):
        assert_close(*(results("sasa with outsiders", "mixtral", device) for device in ("cuda", "cpu")))
