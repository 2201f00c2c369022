import copy
import warnings

import pytest
import torch

from steerx import SAE
from steerx.hf.structure import Site, text_stack
from steerx.sae.sites import site_of
from tests.helpers.models import WIDTH, tiny_model
from tests.sae.conftest import FIXTURES


def random_sae(width=WIDTH, **settings):
    arguments = {"W_enc": torch.randn(width, 12), "W_dec": torch.randn(12, width)}
    return SAE(**arguments | {"site": Site("block_output", 1)} | settings)


def named(architecture, name, **settings):
    model = tiny_model(architecture, **settings)
    model.name_or_path = name
    return model


@pytest.mark.parametrize("name", ["standard", "gated", "layer_norm"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_to_casts_in_place_and_the_input_follows(name, dtype):
    sae = SAE.load(FIXTURES / "sae_lens_6" / name)
    narrow = copy.deepcopy(sae)
    assert narrow.to(dtype) is narrow and narrow.W_dec.dtype == dtype
    x = torch.randn(64, 8, generator=torch.Generator().manual_seed(0))
    out = narrow(x)
    assert out.dtype == dtype and sae(x.to(dtype)).dtype == torch.float32
    assert ((out - sae(x)).norm(dim=1) / sae(x).norm(dim=1)).median() < 0.02
    torch.testing.assert_close(sae(x.double()), sae(x))


def test_each_encoding_carries_its_own_normalisation():
    sae = SAE.load(FIXTURES / "sae_lens_6" / "constant_norm")
    x = torch.randn(3, 8)
    small, large = sae.encode(x), sae.encode(16 * x)
    torch.testing.assert_close(16 * sae.decode(small), sae.decode(large))


def test_compiles_with_a_capacity():
    sae, x = SAE.load(FIXTURES / "sae_lens_6" / "constant_norm"), torch.randn(3, 8)
    compiled = torch.compile(
        lambda x: sae.decode(sae.encode(x, capacity=20)), fullgraph=True, backend="eager"
    )
    torch.testing.assert_close(compiled(x), sae(x))


def test_bad_inputs_are_named():
    sae = random_sae()
    with pytest.raises(ValueError, match=rf"x must have shape \[2, {WIDTH}\]"):
        sae.encode(torch.zeros(2, 5))
    with pytest.raises(TypeError, match="x must have dtype"):
        sae.encode(torch.zeros(WIDTH, dtype=torch.long))
    with pytest.raises(TypeError, match="latents must be"):
        sae.decode(torch.zeros(12))
    with pytest.raises(TypeError, match="source must be"):
        SAE.load(3)


@pytest.mark.parametrize(
    "settings",
    [
        {"W_dec": torch.zeros(3, 3)},
        {"b_dec": torch.zeros(12)},
        {"site": 3},
        {"k": 0},
        {"k": 2, "threshold": torch.zeros(12)},
        {"gate": (torch.zeros(12), None)},
        {"normalize": "rms"},
        {"center": "no"},
    ],
)
def test_bad_settings_are_named(settings):
    with pytest.raises((ValueError, TypeError), match=next(iter(settings))):
        random_sae(**settings)


@pytest.mark.parametrize(
    ("recorded", "architecture", "name"),
    [
        ("gpt2-small", "gpt2", "openai-community/gpt2"),
        ("gpt2-small", "gpt2", "/models/my-copy"),
        ("gpt2-small", "gpt2", ""),
        ("gemma-2-2b", "gemma2", "mirror/Gemma-2-2B"),
        ("gemma-2-2b-it", "gemma2", "/models/gemma-2-2b"),
        ("gemma-v3-4b-pt", "gemma3_multimodal", "google/gemma-3-4b-pt"),
        ("meta-llama/Meta-Llama-3.1-8B", "llama", "meta-llama/Llama-3.1-8B"),
        ("/elsewhere/gpt2", "llama", "owner/model"),
        (None, "peft", "owner/model"),
    ],
)
def test_the_same_model_passes_under_any_name(recorded, architecture, name):
    model = named(architecture, name)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert random_sae(model_name=recorded).check_model(model) is None


@pytest.mark.parametrize(
    ("recorded", "architecture", "name"),
    [
        ("gpt2-small", "llama", "/models/other"),
        ("google/gemma-2-2b", "gemma3", "google/gemma-3-1b-pt"),
        ("google/gemma-2-9b", "gemma2", "google/gemma-2-9b-it"),
        ("meta-llama/Llama-3.1-8B-Instruct", "llama", "meta-llama/Llama-3.1-8B"),
    ],
)
def test_another_model_of_equal_width_is_refused(recorded, architecture, name):
    sae, model = random_sae(model_name=recorded), named(architecture, name)
    with pytest.raises(ValueError, match=f"{recorded}.*{name}.*allow_transfer"):
        sae.check_model(model)
    sae.check_model(model, allow_transfer=True)


def test_without_weights_to_compare_another_name_is_another_model():
    with pytest.raises(
        ValueError, match=r"made for gpt2.* but the model is owner/gpt2-reviews.*names differ"
    ):
        random_sae(model_name="gpt2").check_model(named("gpt2", "owner/gpt2-reviews"))


@pytest.mark.parametrize("architecture", ["gpt2", "llama", "mixtral", "gemma3_multimodal"])
def test_the_named_models_weights_decide_where_they_are_on_disk(tmp_path, architecture):
    tiny_model(architecture).save_pretrained(tmp_path)
    sae = random_sae(model_name=str(tmp_path))
    sae.check_model(named(architecture, "owner/any-name").bfloat16())
    tuned = tiny_model(architecture)
    for weight in text_stack(tuned).blocks[-1].parameters():
        weight.data *= 1.05
    with pytest.raises(ValueError, match="weights differ"):
        sae.check_model(tuned)


@pytest.mark.parametrize("settings", [{}, {"k": 2}, {"normalize": "layer_norm"}])
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_states_that_are_not_finite_never_pass_for_quiet_ones(monkeypatch, settings, bad):
    sae = random_sae(**settings)
    x = torch.ones(3, sae.width).cumsum(-1)
    clean = sae(x)
    x[1, 2] = bad
    with pytest.raises(ValueError, match="NaN or infinite"):
        sae.encode(x)
    monkeypatch.setattr("steerx.sae.sae._must_not_wait", lambda *_: True)
    assert sae.encode(x, capacity=12).values[1].isnan().all() and sae(x)[1].isnan().all()
    torch.testing.assert_close(sae(x)[::2], clean[::2])


def test_states_past_the_range_of_float16():
    sae = random_sae().half()
    with pytest.raises(ValueError, match="overflowed"):
        sae.encode(torch.full((1, sae.width), 1e5))


def test_depth_tells_models_apart(tmp_path):
    tiny_model("llama", num_hidden_layers=3).config.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="depths differ"):
        random_sae(model_name=str(tmp_path)).check_model(tiny_model("llama"))
    with pytest.raises(ValueError, match="depths differ"):
        random_sae(768, model_name="gpt2-small").check_model(tiny_model("gpt2", hidden_size=768))


def test_no_transfer_excuses_the_width_or_the_layer(llama):
    with pytest.raises(ValueError, match="width 8"):
        random_sae(8).check_model(llama, allow_transfer=True)
    with pytest.raises(ValueError, match="no block 5"):
        random_sae(site=Site("block_output", 5)).check_model(llama, allow_transfer=True)


def test_a_base_models_sae_on_a_chat_model_without_a_suffix():
    with pytest.raises(ValueError, match="only one is a chat model"):
        random_sae(model_name="owner/Tiny3-Base").check_model(named("qwen3", "owner/Tiny3"))


def test_a_vision_towers_site_is_refused():
    with pytest.raises(ValueError, match="not supported"):
        site_of("vision_tower.encoder.layers.1")
