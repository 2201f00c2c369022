"""Nothing that steerx keeps about a model outlives a change to it."""

from types import SimpleNamespace

import pytest
import torch
from torch.nn.modules.module import register_module_forward_hook
from torch.testing import assert_close

import steerx
from steerx.hf.staleness import stamp
from tests.helpers import oracle
from tests.helpers.models import VOCAB, tiny_model
from tests.helpers.oracle import prompts


def layer_of(model):
    return oracle.blocks_of(model)[0].mlp.down_proj


CHANGES = {
    "a write through .data": lambda model: layer_of(model).weight.data.mul_(3),
    "two negated rows": lambda model: layer_of(model).weight.data[3:5].neg_(),
    "the adapter's scale": lambda model: layer_of(model).set_scale("default", 30.0),
    "a hook": lambda model: layer_of(model).register_forward_hook(lambda module, args, output: -output),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_processor_called_by_hand_keeps_its_cache_only_until(probe, change):
    model, ids, scores = tiny_model("peft"), prompts(6)["input_ids"], torch.randn(1, VOCAB)
    sasa = steerx.SASA(model, probe, top_k=3)
    sasa(ids[:, :3], scores)
    with oracle.Forwards(model) as shapes:
        sasa(ids[:, :4], scores)
        shapes.clear()
        sasa(ids[:, :5], scores)
        assert {tokens for _, tokens in shapes} == {1}
        CHANGES[change](model)
        steered = sasa(ids, scores)
    assert_close(steered[0], oracle.sasa(model, probe, top_k=3)(ids[0], scores[0]), atol=1e-4, rtol=1e-5)


def test_the_stamp_of_a_graph_sees_configs_settings_objects_and_patched_classes(llama, monkeypatch):
    layer = layer_of(llama)
    layer.options = SimpleNamespace(control=None)
    for change in (
        lambda: setattr(llama.config, "clip_qkv", 0.3),
        lambda: setattr(layer.options, "control", torch.ones(2)),
        lambda: monkeypatch.setattr(type(llama.model.norm), "forward", lambda self, x: x),
        lambda: setattr(layer.weight, "data", layer.weight.data.clone()),
    ):
        before = stamp(llama, "settings")
        assert before == stamp(llama, "settings")
        change()
        assert before != stamp(llama, "settings")


def scores_of(generate, *model, **options):
    options |= {"max_new_tokens": 3, "return_dict_in_generate": True, "output_scores": True}
    return generate(*model, **prompts(5), **options).scores


def test_optimize_follows_negated_replaced_and_converted_weights():
    model = tiny_model("gpt2")
    layer = model.transformer.h[0].mlp.c_proj
    for change in (
        lambda: None,
        *(lambda row=row: layer.weight.data[row].neg_() for row in range(10, 16)),
        lambda: model.load_state_dict(tiny_model("gpt2", seed=1).state_dict(), assign=True),
        model.double,
    ):
        change()
        assert_close(
            scores_of(steerx.generate, model, optimize=True), scores_of(model.generate), atol=1e-4, rtol=0
        )


@pytest.mark.parametrize("form", ["global hook", "patched class"])
def test_linear_layers_are_not_bypassed(llama, monkeypatch, request, form):
    plain, layer = scores_of(llama.generate), layer_of(llama)
    if form == "global hook":
        handle = register_module_forward_hook(
            lambda module, _, output: 2 * output if module is layer else None
        )
        request.addfinalizer(handle.remove)
    else:
        monkeypatch.setattr(torch.nn.Linear, "forward", lambda self, x: 2 * x @ self.weight.T)
    expected = scores_of(llama.generate)
    assert not torch.allclose(expected[0], plain[0])
    assert_close(scores_of(steerx.generate, llama), expected, atol=1e-4, rtol=1e-4)
