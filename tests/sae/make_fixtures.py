"""Remakes tests/sae/fixtures with the tools whose files steerx reads. Run it in each of these environments:

    python tests/sae/make_fixtures.py sae_lens_6 gemma_scope sparsify  # sae-lens 6.61.5, eai-sparsify 1.3.3
    python tests/sae/make_fixtures.py sae_lens_5                       # sae-lens 5.11.0

Each checkpoint gets an expected.safetensors: an input x, and the tool's latents z and reconstruction x_hat.
"""

import json
import os
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from safetensors.torch import save_file

FIXTURES = Path(__file__).parent / "fixtures"
WIDTH, SIZE, K = 8, 20, 4


def randomized(sae):
    """Biases start at zero, which would hide a reader that ignores them."""
    for name, parameter in sae.named_parameters():
        parameter.copy_(
            torch.rand_like(parameter) if "threshold" in name else torch.randn_like(parameter) / 2
        )
    return sae


def inputs():
    x = 1.5 * torch.randn(2, 4, WIDTH) + 0.5
    x[0, 0] = 0
    return x


def record(folder, x, z, x_hat):
    save_file({"x": x, "z": z, "x_hat": x_hat}, folder / "expected.safetensors")


def record_sae_lens(folder, sae):
    x = inputs()
    z = sae.encode(x)
    record(folder, x, z, sae.decode(z))


def sae_lens_6():
    import sae_lens as lens

    standard, topk = lens.StandardSAEConfig, lens.TopKSAEConfig
    cases = {
        "standard": (standard, {}),
        "unshifted": (standard, {"apply_b_dec_to_input": False}),
        "constant_norm": (standard, {"normalize_activations": "constant_norm_rescale"}),
        "layer_norm": (topk, {"k": K, "normalize_activations": "layer_norm"}),
        "average_norm": (lens.GatedSAEConfig, {"normalize_activations": "expected_average_only_in"}),
        "jumprelu": (lens.JumpReLUSAEConfig, {}),
        "topk": (topk, {"k": K}),
        "topk_rescaled": (topk, {"k": K, "rescale_acts_by_decoder_norm": True}),
        "gated": (lens.GatedSAEConfig, {}),
        "batchtopk": (lens.BatchTopKTrainingSAEConfig, {"k": K}),
    }
    for name, (kind, settings) in cases.items():
        folder = FIXTURES / "sae_lens_6" / name
        config = kind(d_in=WIDTH, d_sae=SIZE, **settings)
        config.metadata.hook_name, config.metadata.model_name = "blocks.1.hook_resid_post", "gpt2"
        if name == "batchtopk":
            trained = randomized(lens.BatchTopKTrainingSAE(config))
            trained.topk_threshold.fill_(0.7)
            trained.save_inference_model(folder)
        else:
            randomized(lens.SAE.from_dict(config.to_dict())).save_model(folder)
        sae = lens.SAE.load_from_disk(folder)
        if name == "average_norm":
            sae.fold_activation_norm_scaling_factor(0.6)
        record_sae_lens(folder, sae)


def sae_lens_5():
    from sae_lens import SAE

    common = {
        "architecture": "standard",
        "activation_fn_str": "relu",
        "d_in": WIDTH,
        "d_sae": SIZE,
        "apply_b_dec_to_input": True,
        "finetuning_scaling_factor": False,
        "context_size": 64,
        "model_name": "gpt2",
        "hook_name": "blocks.2.hook_resid_pre",
        "hook_layer": 2,
        "hook_head_index": None,
        "prepend_bos": False,
        "dataset_path": "",
        "dataset_trust_remote_code": False,
        "normalize_activations": "none",
        "dtype": "float32",
        "device": "cpu",
        "sae_lens_training_version": None,
    }
    cases = {
        "standard": {},
        "topk": {"activation_fn_str": "topk", "activation_fn_kwargs": {"k": K}},
        "jumprelu": {"architecture": "jumprelu"},
        "gated": {"architecture": "gated"},
    }
    for name, settings in cases.items():
        folder = FIXTURES / "sae_lens_5" / name
        folder.mkdir(parents=True, exist_ok=True)
        sae = randomized(SAE.from_dict(common | settings))
        sae.save_model(folder)
        record_sae_lens(folder, sae)


def gemma_scope():
    """No tool writes these. They follow the published layout, and sae-lens's readers give their latents."""
    from sae_lens import SAE
    from sae_lens.loading import pretrained_sae_loaders as loaders

    shapes = {"W_enc": (WIDTH, SIZE), "W_dec": (SIZE, WIDTH), "b_enc": (SIZE,), "b_dec": (WIDTH,)}
    tensors = {name: torch.randn(shape) / 2 for name, shape in shapes.items()} | {
        "threshold": torch.rand(SIZE)
    }

    def download(repo_id, filename, subfolder="", **_):
        return FIXTURES / repo_id.removeprefix("google/") / subfolder / filename

    def record_with(loader, repo, path):
        with (
            mock.patch.object(loaders, "hf_hub_download", download),
            mock.patch.object(loaders, "get_safetensors_tensor_shapes", lambda *_: {"w_enc": (WIDTH, SIZE)}),
        ):
            config, weights, _ = loader(f"google/{repo}", path, cfg_overrides={"d_in": WIDTH, "d_sae": SIZE})
        sae = SAE.from_dict(loaders.handle_config_defaulting(config))
        sae.load_state_dict(weights)
        record_sae_lens(FIXTURES / repo / path, sae)

    repo, path = "gemma-scope-9b-it-res", "layer_1/width_16k/average_l0_5"
    (FIXTURES / repo / path).mkdir(parents=True, exist_ok=True)
    np.savez(FIXTURES / repo / path / "params.npz", **{name: item.numpy() for name, item in tensors.items()})
    record_with(loaders.gemma_2_sae_huggingface_loader, repo, path)

    repo, path = "gemma-scope-2-1b-pt", "resid_post/layer_1_width_16k_l0_small"
    (FIXTURES / repo / path).mkdir(parents=True, exist_ok=True)
    save_file(
        {name.lower(): item for name, item in tensors.items()}, FIXTURES / repo / path / "params.safetensors"
    )
    config = {
        "architecture": "jump_relu",
        "model_name": "google/gemma-3-1b-pt",
        "hf_hook_point_in": "model.layers.1.output",
        "hf_hook_point_out": "model.layers.1.output",
    }
    (FIXTURES / repo / path / "config.json").write_text(json.dumps(config))
    record_with(loaders.gemma_3_sae_huggingface_loader, repo, path)


def sparsify():
    os.environ["SPARSIFY_DISABLE_TRITON"] = "1"
    from sparsify import SparseCoder, SparseCoderConfig

    folder = FIXTURES / "sparsify" / "layers.1"
    sae = randomized(SparseCoder(WIDTH, SparseCoderConfig(num_latents=SIZE, k=K)))
    sae.save_to_disk(folder)
    x = inputs().flatten(0, 1)
    values, ids, _ = sae.encode(x)
    record(folder, x, torch.zeros(len(x), SIZE).scatter(1, ids, values), sae.decode(values, ids))


if __name__ == "__main__":
    writers = {writer.__name__: writer for writer in (sae_lens_6, sae_lens_5, gemma_scope, sparsify)}
    for name in sys.argv[1:]:
        torch.manual_seed(0)
        with torch.no_grad():
            writers[name]()
