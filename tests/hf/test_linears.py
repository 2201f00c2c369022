"""Which matrix product serves a model's layers, and that packed copies never go stale."""

import gc
from unittest import mock

import pytest
import torch

import steerx
from steerx.hf import linears
from steerx.ops import packed
from tests.helpers import oracle
from tests.helpers.models import tiny_model
from tests.helpers.oracle import check_generation, prompts, random_probe

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")


@pytest.fixture
def packs(monkeypatch):
    """Counts the weights packed, on a processor that steerx's own product does not serve."""
    for module in (linears, packed):
        monkeypatch.setattr(module, "linear_is_faster", lambda *_: False)
    monkeypatch.setattr(packed, "PackedWeight", mock.Mock(wraps=packed.PackedWeight))
    return packed.PackedWeight


def check(model, optimize=True):
    inputs, probe = prompts(5, 3), random_probe()
    options = {"return_dict_in_generate": True, "output_scores": True, "max_new_tokens": 3}
    output = steerx.generate(
        model, **inputs, **options, logits_processor=[steerx.SASA(model, probe)], optimize=optimize
    )
    check_generation(model, inputs, output, oracle.sasa(model, probe))


@pytest.mark.parametrize("name", ["gpt2", "peft"])
def test_weights_are_packed_once_and_only_when_asked(packs, name):
    model = tiny_model(name)
    before = {key: value.clone() for key, value in model.state_dict().items()}
    check(model, optimize=False)
    assert packs.call_count == 0
    check(model)
    count = packs.call_count
    check(model)
    assert packs.call_count == count > 8 and oracle.untouched(model)
    torch.testing.assert_close(dict(model.state_dict()), before, atol=0, rtol=0)


EDITS = {
    "one number": lambda weight: weight.data[7, 3].add_(1),
    "columns reordered": lambda weight: weight.data.copy_(weight.data.roll(4, dims=1)),
    "rows reordered": lambda weight: weight.data[1:-1].copy_(weight.data[1:-1].flip(0)),
    "replaced": lambda weight: setattr(weight, "data", -weight.data),
}


@pytest.mark.parametrize("edit", EDITS)
def test_a_changed_weight_is_packed_again(packs, llama, edit):
    check(llama)
    count = packs.call_count
    EDITS[edit](llama.model.layers[0].mlp.up_proj.weight)
    check(llama)
    assert packs.call_count == count + 1


def test_steerxs_product_gets_a_copy_of_transposed_weights_only(packs, monkeypatch):
    monkeypatch.setattr(packed, "linear_is_faster", lambda *_: True)
    check(tiny_model("llama"))
    assert packs.call_count == 0
    model = tiny_model("gpt2")
    check(model)
    model.transformer.h[0].mlp.c_fc.weight.data[3, 7] += 1
    check(model)
    assert packs.call_count == 4 * len(model.transformer.h) + 1


def test_copies_go_with_their_model(packs):
    gc.collect()
    before, model = len(linears._packed), tiny_model("llama")
    check(model)
    assert len(linears._packed) > before
    del model
    gc.collect()
    assert len(linears._packed) == before


def test_a_hooked_layer_keeps_its_hook(llama):
    llama.model.layers[0].mlp.up_proj.register_forward_hook(lambda module, args, output: -output)
    check(llama)
