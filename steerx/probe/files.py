"""Reading a probe's fields from steerx's own file and from the steerability toolkit's three forms."""

from __future__ import annotations

from dataclasses import asdict
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from steerx._support import storage
from steerx.hf.identity import ModelIdentity
from steerx.hf.sites import Site, SiteKind
from steerx.text.turns import UserTurn

KIND = "probe"
FORMAT_VERSION = 1
SETTINGS = ("bias", "site", "normalize", "identity", "log_odds_scale", "prompt_format")

_MAX_WIDTH = 2**20
_TOOLKIT_VERSION = 1
_TOOLKIT_SITES: dict[str, SiteKind] = {"layer_input": "block_input", "layer_output": "block_output"}


def read_fields(path: Path) -> dict[str, Any]:
    """The arguments of `Probe`. Content comes before suffix: both tools write their form under any name."""
    if (path / storage.CONTROL_FILE).exists():
        return _own_file(path / storage.CONTROL_FILE)
    if path.is_dir():
        return _toolkit_directory(path)
    if storage.is_safetensors(path):
        return _own_file(path)
    if path.suffix == ".probe":
        return _direction_and_midpoint(storage.json_object(path), "direction", "midpoint")
    if path.suffix == ".pt":
        return _direction_and_midpoint(_tensor_dict(path), "wv", "mu_mu")
    raise ValueError(
        "it is truncated, or neither a steerx probe nor a steerability directory, .probe file or .pt file"
    )


def _own_file(path: Path) -> dict[str, Any]:
    """A probe's own file, or that of a processor which holds one, as `steerx fit` writes."""
    if storage.kind_of(path) != "processor":
        return fields_of(*storage.load(path, KIND, FORMAT_VERSION))
    tensors, settings = storage.load(path, "processor", FORMAT_VERSION)
    if settings["probe"] is None:
        raise ValueError("it holds a processor without a probe")
    return fields_of(tensors, settings["probe"])


def settings_of(probe: Any) -> dict[str, Any]:
    """What a file keeps beside the tensor "weight"."""
    fields = asdict(probe)
    optional = {name: fields[name] for name in ("user_turn", "peaks") if fields[name]}
    return {**{name: fields[name] for name in SETTINGS}, **optional}


def fields_of(tensors: dict[str, Tensor], settings: dict[str, Any]) -> dict[str, Any]:
    fields = {name: settings[name] for name in SETTINGS}
    identity = None if fields["identity"] is None else ModelIdentity(**fields["identity"])
    fields["peaks"] = settings.get("peaks", False)
    fields["user_turn"] = UserTurn(**settings["user_turn"]) if "user_turn" in settings else None
    return {**fields, "weight": tensors["weight"], "site": Site(**fields["site"]), "identity": identity}


def _toolkit_directory(path: Path) -> dict[str, Any]:
    if not (path / "probe.json").is_file():
        raise ValueError("it is a directory without a probe.json")
    settings = storage.json_object(path / "probe.json")
    storage.check_version(settings["format_version"], _TOOLKIT_VERSION)
    supported = {"polarity": ["positives_high"], "pooling": ["last"], "location": [*_TOOLKIT_SITES]}
    for name, values in supported.items():
        if settings[name] not in values:
            raise ValueError(f"{name} {settings[name]!r} is not supported, only {' or '.join(values)}")
    layers = settings["layer_ids"]
    if not isinstance(layers, list) or len(layers) != 1:
        raise ValueError(f"layer_ids must list exactly one layer, got {layers!r}")
    meta = dict(settings.get("meta") or {})
    # The toolkit's own fingerprint hashes the dtype and the config's text, so it cannot tell models apart.
    model_type = None if settings["model_type"] == "unknown" else settings["model_type"]
    return {
        "site": Site(_TOOLKIT_SITES[settings["location"]], layers[0]),
        "weight": safetensors.torch.load_file(path / "probe.safetensors")[f"weights.{layers[0]}"],
        "bias": settings["bias"],
        "identity": ModelIdentity(model_type, meta.get("model_ref")),
        "prompt_format": meta.get("prompt_format", "raw"),
    }


def _direction_and_midpoint(content: dict[str, Any], direction: str, midpoint: str) -> dict[str, Any]:
    weight, centre = _vector(direction, content[direction]), _vector(midpoint, content[midpoint])
    if len(weight) != len(centre):
        raise ValueError(f"{direction} has {len(weight)} values but {midpoint} has {len(centre)}")
    return {"weight": weight, "bias": -float(weight @ centre), "site": Site("final_norm")}


def _vector(name: str, values: Any) -> Tensor:
    problem = f"{name} must be one list of finite numbers"
    if isinstance(values, Tensor) and values.numel() > _MAX_WIDTH:  # a small file can hold a vast view
        raise ValueError(f"{name} has {values.numel()} values, more than any model is wide")
    try:
        vector = torch.as_tensor(values, dtype=torch.float64).detach()
        if vector.ndim == 0 or vector.numel() != max(vector.shape) or not vector.isfinite().all():
            raise ValueError(problem)
    except (TypeError, ValueError, RuntimeError) as error:
        raise ValueError(problem) from error
    return vector.flatten()  # a row or a column will do


def _tensor_dict(path: Path) -> dict[str, Any]:
    try:
        content = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # the unpickler can raise nearly anything
        raise ValueError("it is damaged, or holds objects that only running its code could load") from error
    if not isinstance(content, dict):
        advice = f". {storage.BARE_TENSOR_ADVICE}" if isinstance(content, Tensor) else ""
        raise ValueError(f"it must hold a dict, not a {type(content).__name__}{advice}")
    return content
