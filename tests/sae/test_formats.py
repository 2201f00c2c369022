"""Checkpoints against the latents that their own tools computed; see make_fixtures.py."""

import json
import pickle

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from steerx import SAE
from steerx.hf.structure import Site
from tests.sae.conftest import FIXTURES, GEMMA_SCOPE, GEMMA_SCOPE_2, SPARSIFY

NEW, OLD = "sae_lens_6/standard", "sae_lens_5/standard"
BLOCK_1 = Site("block_output", 1)
CHECKPOINTS = [
    *(
        f"sae_lens_6/{name}"
        for name in ("standard", "jumprelu", "topk", "topk_rescaled", "gated", "batchtopk")
    ),
    *(f"sae_lens_6/{name}" for name in ("unshifted", "constant_norm", "layer_norm", "average_norm")),
    *(f"sae_lens_5/{name}" for name in ("standard", "jumprelu", "topk", "gated")),
    GEMMA_SCOPE,
    GEMMA_SCOPE_2,
    SPARSIFY,
]


def assert_matches(sae, name):
    expected = load_file(FIXTURES / name / "expected.safetensors")
    assert 0 < expected["z"].count_nonzero() < expected["z"].numel()
    latents = sae.encode(expected["x"])
    torch.testing.assert_close(latents.to_dense(), expected["z"])
    torch.testing.assert_close(sae.decode(latents), expected["x_hat"])


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_latents_and_reconstruction_equal_the_tools(name):
    sae = SAE.load(FIXTURES / name, norm_scale=0.6 if "average_norm" in name else None)
    assert_matches(sae, name)
    assert (sae.site, sae.width, sae.size) == (BLOCK_1, 8, 20)
    assert sae.prepend_bos == ("sae_lens_5" not in name)


@pytest.mark.parametrize(
    ("name", "file", "model"),
    [
        (NEW, "sae_weights.safetensors", "gpt2"),
        (OLD, "cfg.json", "gpt2"),
        (GEMMA_SCOPE, "params.npz", "google/gemma-2-9b-it"),
        (GEMMA_SCOPE_2, "params.safetensors", "google/gemma-3-1b-pt"),
        (SPARSIFY, "sae.safetensors", None),
    ],
)
def test_a_file_stands_for_its_checkpoint(name, file, model, monkeypatch):
    monkeypatch.chdir(FIXTURES / name)
    sae = SAE.load(file)
    assert_matches(sae, name)
    assert (sae.site, sae.model_name) == (BLOCK_1, model)


def test_links_keep_their_own_path(tmp_path, edited):
    blob = (edited(GEMMA_SCOPE, to="blobs") / "params.npz").rename(tmp_path / "0123abcd")
    folder = tmp_path / "models--google--gemma-scope-2b-pt-res/snapshots/f00/layer_20/width_16k/l0"
    folder.mkdir(parents=True)
    (folder / "params.npz").symlink_to(blob)
    sae = SAE.load(folder / "params.npz")
    assert (sae.site.block, sae.model_name) == (20, "google/gemma-2-2b")


def test_the_oldest_configs(edited):
    absent = dict.fromkeys(["hook_name", "architecture", "activation_fn_str", "apply_b_dec_to_input"])
    config = absent | {"hook_point": "blocks.1.hook_resid_post", "prepend_bos": None}
    sae = SAE.load(edited(OLD, config | {"normalize_activations": False}, {"scaling_factor": torch.ones(20)}))
    assert_matches(sae, OLD)
    assert sae.prepend_bos and sae.site == BLOCK_1


def test_gemma_scope_2_without_a_config(edited):
    residual, mlp = edited(GEMMA_SCOPE_2), edited(GEMMA_SCOPE_2, to="mlp_out_all/layer_1_width_16k_l0_big")
    for folder in (residual, mlp):
        (folder / "config.json").unlink()
    sae = SAE.load(residual)
    assert_matches(sae, GEMMA_SCOPE_2)
    assert (sae.site, sae.model_name) == (BLOCK_1, "google/gemma-3-1b-pt")
    with pytest.raises(ValueError, match="mlp_out' is not supported"):
        SAE.load(mlp)


def test_sparsify_reads_the_model_from_its_training_config(edited):
    folder = edited(SPARSIFY)
    (folder.parent / "config.json").write_text(json.dumps({"model": "EleutherAI/pythia-70m"}))
    assert SAE.load(folder).model_name == "EleutherAI/pythia-70m"


@pytest.mark.parametrize(
    ("hook", "site"),
    [
        ("blocks.0.hook_resid_pre", Site("block_input", 0)),
        ("blocks.12.hook_resid_pre", Site("block_output", 11)),
        ("blocks.12.hook_resid_post", Site("block_output", 12)),
        ("model.language_model.layers.12", Site("block_output", 12)),
        ("transformer.h.0", Site("block_output", 0)),
    ],
)
def test_hook_names(edited, hook, site):
    assert SAE.load(edited(OLD, {"hook_name": hook})).site == site


@pytest.mark.parametrize("name", [SPARSIFY, GEMMA_SCOPE])
def test_a_renamed_folder_needs_its_layer(edited, name):
    folder = edited(name, to="renamed")
    with pytest.raises(ValueError, match="pass layer="):
        SAE.load(folder)
    assert SAE.load(folder, layer=0).site == Site("block_output", 0)
    with pytest.raises(ValueError, match="layer=3 contradicts"):
        SAE.load(FIXTURES / name, layer=3)


def test_a_moved_gemma_scope_file_is_not_taken_for_a_residual_sae(edited):
    folder = edited(GEMMA_SCOPE, to="mine/layer_1/width_16k/average_l0_5")
    with pytest.raises(ValueError, match=r"nothing tells a residual SAE.*layer=1"):
        SAE.load(folder)
    assert_matches(SAE.load(folder, layer=1), GEMMA_SCOPE)


def test_what_only_the_registry_of_published_saes_records(edited):
    normed, size = "sae_lens_6/constant_norm", 65536
    for folder in "Mistral-7B-Residual-Stream-SAEs/any", "mistral_7b_layer_8":
        assert_matches(SAE.load(edited(normed, {"normalize_activations": "none"}, to=folder)), normed)
    config = {"model_name": "mistral-7b", "d_sae": size, "hook_name": "blocks.16.hook_resid_pre"}
    wide = {"W_enc": torch.zeros(8, size), "W_dec": torch.zeros(size, 8), "b_enc": torch.zeros(size)}
    assert SAE.load(edited(OLD, config, wide)).normalize == "constant_norm_rescale"
    folder = edited("sae_lens_6/average_norm", to="gemma_2b_blocks.12.hook_resid_post_16384")
    torch.testing.assert_close(SAE.load(folder).W_enc, SAE.load(folder, norm_scale=0.2138194).W_enc)


@pytest.mark.parametrize(("name", "file"), [(NEW, "sae_weights.safetensors"), (GEMMA_SCOPE, "params.npz")])
def test_a_git_lfs_pointer(edited, name, file):
    (folder := edited(name)).joinpath(file).write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(ValueError, match="git lfs pull"):
        SAE.load(folder)


def test_centred_residuals(edited):
    plain = SAE.load(FIXTURES / OLD)
    x = torch.randn(5, 8) + 3
    mean = x.mean(-1, keepdim=True)
    size = 24576
    like_jb = (
        {"model_name": "gpt2-small", "d_sae": size},
        {"W_enc": torch.zeros(8, size), "W_dec": torch.zeros(size, 8), "b_enc": torch.zeros(size)},
    )
    published = edited(OLD, to="GPT2-Small-SAEs-Reformatted/blocks.2.hook_resid_pre")
    recorded = edited(OLD, {"model_from_pretrained_kwargs": {"center_writing_weights": True}})
    for sae in (SAE.load(published), SAE.load(recorded), SAE.load(FIXTURES / OLD, center=True)):
        torch.testing.assert_close(sae.encode(x).to_dense(), plain.encode(x - mean).to_dense())
        torch.testing.assert_close(sae(x), plain(x - mean) + mean)
    assert SAE.load(edited(OLD, *like_jb, to="renamed")).center
    assert not SAE.load(published, center=False).center and not plain.center


@pytest.mark.parametrize(
    ("name", "config", "message"),
    [
        (NEW, {"architecture": "jumprelu_transcoder"}, "'jumprelu_transcoder' is not supported"),
        (NEW, {"architecture": "matching_pursuit"}, "'matching_pursuit' is not supported"),
        (NEW, {"normalize_activations": "covariance_whitening"}, "'covariance_whitening' is not supported"),
        (NEW, {"normalize_activations": "expected_average_only_in"}, "pass norm_scale="),
        (NEW, {"architecture": "topk"}, "needs a k"),
        (NEW, {"architecture": "jumprelu"}, "lacks the tensors threshold"),
        (NEW, {"apply_b_dec_to_input": "false"}, "apply_b_dec_to_input in its config must be of type bool"),
        (NEW, {"d_in": 9}, "d_in 9, but its weights 8"),
        (NEW, {"metadata": None}, "pass layer="),
        (OLD, {"normalize_activations": True}, "pass norm_scale="),
        (OLD, {"hook_name": "blocks.1.attn.hook_z"}, "'blocks.1.attn.hook_z' is not supported"),
        (OLD, {"hook_name": "blocks.1.hook_mlp_out"}, "hook_mlp_out' is not supported"),
        (OLD, {"hook_name": "blocks.1.hook_resid_mid"}, "hook_resid_mid' is not supported"),
        (OLD, {"hook_name_out": "blocks.2.hook_resid_post"}, "transcoders"),
        (OLD, {"activation_fn_str": "tanh-relu"}, "'tanh-relu' is not supported"),
        ("sae_lens_5/topk", {"activation_fn_kwargs": {"k": 2, "signed": True}}, "signed TopK"),
        (SPARSIFY, {"transcode": True}, "transcoders"),
        (SPARSIFY, {"skip_connection": True}, "skip connections"),
        (SPARSIFY, {"activation": "groupmax"}, "'groupmax' is not supported"),
        (GEMMA_SCOPE_2, {"hf_hook_point_out": "model.layers.1.mlp.output"}, "transcoders"),
        (GEMMA_SCOPE_2, {"architecture": "crosscoder"}, "'crosscoder' is not supported"),
    ],
)
def test_configs_that_are_refused(edited, name, config, message):
    folder = edited(name, config)
    with pytest.raises(ValueError, match=message) as error:
        SAE.load(folder)
    assert str(folder) in str(error.value)


@pytest.mark.parametrize(
    ("name", "to", "message"),
    [
        (SPARSIFY, "layers.1.mlp", "'layers.1.mlp' is not supported"),
        (SPARSIFY, "embed_tokens", "'embed_tokens' is not supported"),
        (GEMMA_SCOPE, "gemma-scope-2b-pt-mlp/layer_1/width_16k/l0", "'mlp' SAEs are not supported"),
        (GEMMA_SCOPE, "gemma-scope-2b-pt-transcoders/layer_1/width_16k/l0", "'transcoders'"),
        (GEMMA_SCOPE, "gemma-scope-2b-pt-res/embedding/width_4k/l0", "'embedding' is not supported"),
    ],
)
def test_folders_that_are_refused_even_with_a_layer(edited, name, to, message):
    with pytest.raises(ValueError, match=message):
        SAE.load(edited(name, to=to), layer=1)


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ({"W_dec": None}, "lacks the tensors W_dec"),
        ({"W_skip": torch.zeros(8, 8)}, "W_skip .* not supported"),
        ({"scaling_factor": torch.full((20,), 2.0)}, "scaling_factor .* not supported"),
        ({"W_dec": torch.zeros(8, 20)}, r"W_dec \[8, 20\] must have shapes"),
        ({"b_enc": torch.zeros(8)}, "b_enc must have shape"),
        ({"b_dec": torch.full((8,), torch.nan)}, "b_dec holds NaN"),
        ({"W_enc": torch.zeros(8, 20, dtype=torch.int8)}, "unsupported dtype"),
    ],
)
def test_tensors_that_are_refused(edited, tensors, message):
    with pytest.raises(ValueError, match=message):
        SAE.load(edited(NEW, tensors=tensors))


@pytest.mark.parametrize(
    ("name", "file"), [(NEW, "cfg.json"), (NEW, "sae_weights.safetensors"), (GEMMA_SCOPE, "params.npz")]
)
@pytest.mark.parametrize("length", [0, 100])
def test_truncated_files(edited, name, file, length):
    path = edited(name) / file
    path.write_bytes(path.read_bytes()[:length])
    with pytest.raises(ValueError, match=r"not valid JSON|truncated"):
        SAE.load(path.parent)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows(edited, encoding):
    path = edited(NEW) / "cfg.json"
    path.write_text(path.read_text() + "\r\n", encoding=encoding)
    assert_matches(SAE.load(path), NEW)


def test_the_loaded_weights_outlive_their_file(edited):
    path = edited(NEW) / "sae_weights.safetensors"
    sae = SAE.load(path)
    path.write_bytes(bytes(path.stat().st_size))
    assert_matches(sae, NEW)


def test_nothing_is_unpickled(tmp_path):
    class Trap:
        def __reduce__(self):
            return open, (str(tmp_path / "sprung"), "w")

    np.savez(tmp_path / "objects.npz", W_enc=np.array([Trap()], dtype=object))
    for name in ("sae.pt", "disguised.npz"):
        (tmp_path / name).write_bytes(pickle.dumps(Trap()))
    for name, message in {"sae.pt": "pickle", "objects.npz": "pickle", "disguised.npz": "damaged"}.items():
        with pytest.raises(ValueError, match=message):
            SAE.load(tmp_path / name, layer=0)
    assert not (tmp_path / "sprung").exists()


def test_missing_files(edited, tmp_path):
    with pytest.raises(FileNotFoundError, match="holds no SAE"):
        SAE.load(tmp_path)
    with pytest.raises(FileNotFoundError, match=r"one of the 4 SAEs .*gated"):
        SAE.load(FIXTURES / "sae_lens_5")
    for file in ("cfg.json", "sae_weights.safetensors"):
        folder = edited(NEW, to=file[:3])
        (folder / file).unlink()
        with pytest.raises(FileNotFoundError, match=f"has no {file}"):
            SAE.load(folder)


@pytest.mark.parametrize(
    "options",
    [
        {"layer": -1},
        {"layer": True},
        {"center": 1},
        {"norm_scale": 0},
        {"norm_scale": "2"},
        {"revision": "main"},
    ],
)
def test_bad_options_are_named(options):
    with pytest.raises((ValueError, TypeError), match=next(iter(options))):
        SAE.load(FIXTURES / NEW, **options)
