"""Candidates go in chunks where each one makes the model copy something large."""

import pytest
import torch
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

import steerx
from steerx.candidates import session
from steerx.candidates.cache import Store
from tests.helpers.models import tiny_model
from tests.helpers.oracle import Forwards, check_generation, prompts, sasa


def _unpacking(module, query, key, value, *args, **kwargs):
    """Like FlashAttention, it takes the keys and values in a way that steerx has no shortcut for."""
    return sdpa_attention_forward(module, query, key.clone(), value.clone(), *args, **kwargs)


AttentionInterface.register("unpacking", _unpacking)
AttentionMaskInterface.register("unpacking", sdpa_mask)

LAYER = 2 * 2 * 6 * 8 * 4  # the bytes of one layer's keys and values for six tokens
EXPERTS = 2 * 3 * 32 * 48 * 4  # and of the two experts that a token goes to


@pytest.mark.parametrize(
    ("name", "settings", "bound", "rows"),
    [
        ("llama", {}, 5 * LAYER, 20),
        ("llama", {"attn_implementation": "unpacking"}, 5 * LAYER, 5),
        ("mixtral", {}, 4 * EXPERTS, 20),
        ("mixtral", {"experts_implementation": "batched_mm"}, 4 * EXPERTS, 4),
    ],
)
def test_the_bound_on_copies(name, settings, bound, rows, probe, run, monkeypatch):
    monkeypatch.setattr(session, "_MAX_COPIED_BYTES", bound)
    model, inputs = tiny_model(name, **settings), prompts(6)
    processor = steerx.SASA(model, probe)
    with Forwards(model) as shapes:
        output = run(model, [processor], max_new_tokens=1, **inputs)
    assert {shape[0] for shape in shapes[1:]} == {rows}
    check_generation(model, inputs, output, sasa(model, probe))


def test_prompts_of_many_lengths_share_a_few_strides():
    strides = {Store().hold(torch.zeros(1, 2, length, 4), 20).stride() for length in range(1, 100)}
    assert len(strides) == 2
