"""Where the right text cannot be had, an error names the cause."""

import pytest
import torch

import steerx
from tests.helpers.models import EOS, tiny_model
from tests.helpers.oracle import prompts
from tests.vectors.helpers import random_vector


def test_a_paged_cache(llama):
    with pytest.raises(ValueError, match="paged"):
        steerx.generate(llama, **prompts(3), control=random_vector(), cache_implementation="paged")


@pytest.mark.parametrize("options", [{}, {"use_cache": False}, {"num_beams": 2}], ids=" ".join)
def test_greedy_decoding_from_an_overflow(llama, options):
    model, vector = llama.half(), random_vector().with_strength(1e6)
    with pytest.raises(ValueError, match="scores contain NaN"):
        steerx.generate(model, **prompts(3), control=vector, max_new_tokens=2, **options)
    with pytest.raises(ValueError, match="scores contain NaN"), vector.apply(model):
        model.generate(**prompts(3), max_new_tokens=2, **options)


def test_padding_is_found_without_a_mask_only_where_it_is_certain(llama):
    continuation, ids = torch.tensor([[7], [8]]), torch.tensor([[EOS, 5, 6], [4, 5, 6]])
    with pytest.raises(ValueError, match="either padding or text"):
        steerx.logprobs(llama, ids, continuation)
    model = tiny_model("llama", pad_token_id=3)
    padded = steerx.logprobs(model, torch.tensor([[3, EOS, 6], [EOS, 5, 6]]), continuation)
    torch.testing.assert_close(padded[:1], steerx.logprobs(model, torch.tensor([[EOS, 6]]), continuation[:1]))
