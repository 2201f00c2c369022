"""A seed fixes one call's text, and no other caller's."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import steerx
from tests.helpers.graph import device  # noqa: F401 (a fixture)
from tests.helpers.models import tiny_model, tiny_tokenizer
from tests.helpers.oracle import prompts


def bounded(step):
    return (step.candidate_ids % 2).float()


bounded.bounds = (0.0, 1.0)

WAYS = {
    "own loop": dict,
    "pruned": lambda: {"control": steerx.ValueGuidance(bounded, top_k=20)},
    "no cache": lambda: {"use_cache": False},
    "beams": lambda: {"num_beams": 2, "temperature": 3.0},
    "assistant": lambda: {"assistant_model": tiny_model("llama", seed=1)},
}


def check_seeds(model, **options):
    inputs, state = {name: rows.to(model.device) for name, rows in prompts(4).items()}, torch.get_rng_state()
    first, other, again = (
        steerx.generate(model, **inputs, do_sample=True, max_new_tokens=8, seed=seed, **options).tolist()
        for seed in (1, 2, 1)
    )
    assert first == again != other
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("way", WAYS)
def test_a_seed_fixes_the_text_and_leaves_the_global_generator_alone(llama, way):
    check_seeds(llama, **WAYS[way]())


def test_in_a_graph(llama, device):  # noqa: F811
    check_seeds(llama.to(device), optimize=True)


def test_without_a_seed_generate_follows_torchs_as_transformers_does(llama):
    def write():
        return steerx.generate(llama, **prompts(4), do_sample=True, max_new_tokens=8).tolist()

    torch.manual_seed(0)
    first, second = write(), write()
    torch.manual_seed(0)
    assert write() == first != second


def test_complete_samples_afresh_unless_seeded_also_in_threads(llama):
    tokenizer, state = tiny_tokenizer(), torch.get_rng_state()

    def write(seed):
        return [
            each.ids for each in steerx.complete(llama, tokenizer, ["a", "bc"], seed=seed, max_new_tokens=8)
        ]

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(write, range(4))) == list(map(write, range(4)))
    assert write(None) != write(None)
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("seed", [-1, 1.5, "1", 2**64])
def test_a_bad_seed(llama, seed):
    with pytest.raises((TypeError, ValueError), match="seed"):
        steerx.generate(llama, **prompts(4), seed=seed, max_new_tokens=1)
