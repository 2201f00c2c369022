"""The checkpoint formats. Each reader returns the arguments of `SAE`.

A reader refuses what it can before it asks for the weights, which may be gigabytes to download.
"""

from __future__ import annotations

import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from steerx._support import storage
from steerx.ops.rule import real_number
from steerx.sae.normalization import NORMALIZATIONS
from steerx.sae.sites import is_hook, resolve_site
from steerx.sae.sources import Source
from steerx.sae.weights import Weights, fold_decoder_norms, fold_input_scale, read_weights

Settings = dict[str, Any]

# SAELens's architectures, and their tensors beside W_enc, W_dec and b_dec.
_ARCHITECTURES = {
    "standard": ["b_enc"],
    "topk": ["b_enc"],
    "jumprelu": ["b_enc", "threshold"],
    "gated": ["b_gate", "b_mag", "r_mag"],
}
# Repositories and releases that were trained on TransformerLens's centred residual, and don't record it.
_CENTRED = re.compile(r"gpt2-small-(res-jb|saes-reformatted|feature-splitting-experiment)", re.IGNORECASE)
# These were trained on tokens of one norm, which SAELens's registry adds to their configs.
_CONSTANT_NORM = re.compile(r"mistral-7b-(residual-stream-saes|res-wg)|/mistral_7b_layer_\d+$", re.IGNORECASE)
# The scales for expected_average_only_in that the registry has, by the SAE's folder.
_NORM_SCALES = {"gemma_2b_blocks.12.hook_resid_post_16384": 0.21381938399317255}


@dataclass(frozen=True)
class Options:
    """What the caller knows and the checkpoint may not."""

    layer: int | None
    center: bool | None
    norm_scale: float | None

    def __post_init__(self) -> None:
        if self.layer is not None and (type(self.layer) is not int or self.layer < 0):
            raise ValueError(f"layer must be a whole number from 0 up, got {self.layer!r}")
        if not isinstance(self.center, bool | None):
            raise TypeError(f"center must be True, False or None, got {self.center!r}")
        if self.norm_scale is not None and not 0 < real_number("norm_scale", self.norm_scale) < math.inf:
            raise ValueError(f"norm_scale must be positive and finite, got {self.norm_scale}")


def read(source: Source, options: Options) -> Settings:
    arguments = _read_any(source, options)
    if options.center is not None:
        arguments["center"] = options.center
    if options.norm_scale is not None:
        if arguments.get("normalize", "none") != "none":
            raise ValueError(f"norm_scale does not apply to an SAE with {arguments['normalize']}")
        fold_input_scale(arguments, options.norm_scale)
    return arguments


def _read_any(source: Source, options: Options) -> Settings:
    if source.weights and source.weights.endswith(".npz"):
        return _gemma_scope(source, options)
    if path := source.find("cfg.json"):
        config = _read_json(path)
        is_sparsify = "k" in config and not config.keys() & {"d_sae", "metadata", "hook_name", "hook_point"}
        return (_sparsify if is_sparsify else _sae_lens)(source, config, options)
    config = _read_json(source.find("config.json")) or _gemma_scope_2_config(source)
    if "hf_hook_point_in" in config:
        return _gemma_scope_2(source, config, options)
    # Gemma Scope's path may be refused, so look at it before downloading.
    if not source.weights and (
        re.search(r"width_\w+/", source.folder.as_posix()) or source.find("params.npz")
    ):
        return _gemma_scope(source, options)
    raise source.not_found("cfg.json or config.json")


def _sae_lens(source: Source, config: Settings, options: Options) -> Settings:
    config = config | _entry(config, "metadata", dict, {})  # before version 6 the config was flat
    architecture, k = _sae_lens_architecture(config)
    site = resolve_site(_entry(config, "hook_name", str, _entry(config, "hook_point", str)), options.layer)
    normalize, scale = _sae_lens_normalization(source, config, options)
    weights = _weights(source, "sae_weights.safetensors", architecture, config)
    if architecture == "topk" and _entry(config, "rescale_acts_by_decoder_norm", bool):
        fold_decoder_norms(weights)
    if scale:
        fold_input_scale(weights, scale)
    gate = None
    if architecture == "gated":
        weights["b_enc"], gate = weights.pop("b_mag"), (weights.pop("b_gate"), weights.pop("r_mag"))
    return {
        **weights,
        "site": site,
        "k": k,
        "gate": gate,
        "subtract_b_dec": _entry(config, "apply_b_dec_to_input", bool, True),
        "normalize": normalize,
        "center": _is_centred(source, config),
        "prepend_bos": _entry(config, "prepend_bos", bool, True),
        "model_name": _entry(config, "model_name", str),
    }


def _sae_lens_architecture(config: Settings) -> tuple[str, int | None]:
    if _entry(config, "hook_name_out", str):
        raise ValueError("transcoders are not supported")
    architecture = _entry(config, "architecture", str, "standard")
    if architecture not in _ARCHITECTURES:
        raise ValueError(f"the architecture {architecture!r} is not supported; {list(_ARCHITECTURES)} are")
    function = _entry(config, "activation_fn_str", str, _entry(config, "activation_fn", str, "relu"))
    if function not in ("relu", "topk") or (function == "topk" and architecture in ("jumprelu", "gated")):
        raise ValueError(f"the activation function {function!r} is not supported in a {architecture} SAE")
    if "topk" not in (architecture, function):
        return architecture, None
    return "topk", _top_k(config | _entry(config, "activation_fn_kwargs", dict, {}))


def _sae_lens_normalization(source: Source, config: Settings, options: Options) -> tuple[str, float | None]:
    """What is done to each token, and a known scale to fold into the weights."""
    normalize = config.get("normalize_activations") or "none"
    if normalize == "none" and options.norm_scale is None and _is_constant_norm(source, config):
        return "constant_norm_rescale", None
    if normalize is True or normalize == "expected_average_only_in":
        if options.norm_scale is None and source.folder.name in _NORM_SCALES:
            return "none", _NORM_SCALES[source.folder.name]
        if options.norm_scale is None:
            raise ValueError(
                "it was trained with expected_average_only_in, whose scale is not in the file; pass "
                "norm_scale=sqrt(width) / the activations' mean norm, or 1.0 if the scale is folded in"
            )
        return "none", None
    if normalize not in NORMALIZATIONS:
        raise ValueError(f"normalize_activations {normalize!r} is not supported")
    return str(normalize), None


def _is_constant_norm(source: Source, config: Settings) -> bool:
    """A renamed copy of mistral-7b-res-wg is known by its config."""
    hook, model = config.get("hook_point") or config.get("hook_name"), str(config.get("model_name"))
    alike = "mistral-7b" in model.lower() and config.get("d_sae") == 65536
    published = [f"blocks.{block}.hook_resid_pre" for block in (8, 16, 24)]
    return bool(_CONSTANT_NORM.search(source.folder.as_posix())) or (alike and hook in published)


def _is_centred(source: Source, config: Settings) -> bool:
    recorded = _entry(
        _entry(config, "model_from_pretrained_kwargs", dict, {}), "center_writing_weights", bool
    )
    if recorded is not None:
        return bool(recorded)
    # A renamed copy of gpt2-small-res-jb is known by its config.
    like_jb = (config.get("model_name"), config.get("d_sae")) == ("gpt2-small", 24576)
    hook = config.get("hook_point") or config.get("hook_name") or ""
    return bool(_CENTRED.search(str(source.folder))) or (like_jb and hook.endswith("hook_resid_pre"))


def _sparsify(source: Source, config: Settings, options: Options) -> Settings:
    if _entry(config, "transcode", bool) or _entry(config, "skip_connection", bool):
        raise ValueError("transcoders and skip connections are not supported")
    if (activation := _entry(config, "activation", str, "topk")) != "topk":
        raise ValueError(f"the activation {activation!r} is not supported")
    site = resolve_site(source.folder.name if is_hook(source.folder.name) else None, options.layer)
    k = _top_k(config)
    training = _read_json(source.fetch(source.folder.parent / "config.json"))
    weights = _weights(source, "sae.safetensors", "topk", config)
    return {**weights, "site": site, "k": k, "model_name": _entry(training, "model", str)}


def _gemma_scope(source: Source, options: Options) -> Settings:
    """Only the path tells: gemma-scope-9b-it-res/layer_31/width_16k/average_l0_76."""
    path = source.folder.as_posix()
    repository = re.search(r".*gemma-scope-(\d+b)-(pt|it)-([a-z]+)", path)
    if repository and repository[3] != "res":
        raise ValueError(f"Gemma Scope's {repository[3]!r} SAEs are not supported; its 'res' SAEs are")
    place = re.search(r"(?:.*/)?(?:layer_(\d+)|embedding)(?:/|$)", path)
    hook = place and (f"layers.{place[1]}" if place[1] else "embedding")
    site = resolve_site(hook, options.layer)
    if not repository and options.layer is None:
        raise ValueError(
            "outside its gemma-scope-... folder, nothing tells a residual SAE from an MLP's or attention's; "
            f"if it reads the output of block {site.block}, pass layer={site.block}"
        )
    name = repository and f"google/gemma-2-{repository[1]}" + ("-it" if repository[2] == "it" else "")
    weights = _weights(source, "params.npz", "jumprelu", {})
    return {**weights, "site": site, "subtract_b_dec": False, "model_name": name}


def _gemma_scope_2(source: Source, config: Settings, options: Options) -> Settings:
    hook = _entry(config, "hf_hook_point_in", str)
    if _entry(config, "hf_hook_point_out", str, hook) != hook or _entry(config, "affine_connection", bool):
        raise ValueError("transcoders are not supported")
    if (architecture := _entry(config, "architecture", str, "jump_relu")) != "jump_relu":
        raise ValueError(f"the architecture {architecture!r} is not supported")
    site = resolve_site(hook, options.layer)
    weights = _weights(source, "params.safetensors", "jumprelu", {})
    return {**weights, "site": site, "subtract_b_dec": False, "model_name": _entry(config, "model_name", str)}


def _gemma_scope_2_config(source: Source) -> Settings:
    """Some have no config, but the path tells: gemma-scope-2-1b-pt/resid_post/layer_7_width_16k_l0_big."""
    path = source.folder.as_posix()
    place = re.search(r"(resid_post|attn_out|mlp_out|transcoder)\w*/layer_(\d+)_width_[^/]*$", path)
    if not place:
        return {}
    model = re.search(r".*gemma-scope-2-(\d+[mb]-(?:pt|it))", path)
    inside = "output" if place[1] == "resid_post" else place[1]
    hook = f"model.layers.{place[2]}.{inside}"
    return {"hf_hook_point_in": hook, "model_name": model and f"google/gemma-3-{model[1]}"}


def _top_k(config: Settings) -> int:
    if _entry(config, "signed", bool):
        raise ValueError("signed TopK is not supported")
    if (k := _entry(config, "k", int, 0)) < 1:
        raise ValueError(f"a TopK SAE needs a k from 1 up in its config, got {config.get('k')}")
    return int(k)


def _weights(source: Source, usual_name: str, architecture: str, config: Settings) -> Weights:
    weights = read_weights(source.require(source.weights or usual_name), _ARCHITECTURES[architecture])
    for key, size in zip(("d_in", "d_sae"), weights["W_enc"].shape, strict=True):
        if _entry(config, key, int, size) != size:
            raise ValueError(f"its config has {key} {config[key]}, but its weights {size}")
    return weights


def _read_json(path: Path | None) -> Settings:
    return {} if path is None else storage.json_object(path)


def _entry(config: Settings, key: str, kind: type, default: Any = None) -> Any:
    """An entry of exactly this type, since "false" would count as true. Null is the same as absent."""
    value = config.get(key)
    if value is not None and type(value) is not kind:
        raise ValueError(f"{key} in its config must be of type {kind.__name__}, got {value!r}")
    return default if value is None else value
