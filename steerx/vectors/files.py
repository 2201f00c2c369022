"""A vector's fields in steerx's own file, and the choice between that and GGUF."""

from __future__ import annotations

import json
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from steerx._support import storage
from steerx.controls import State
from steerx.hf.identity import ModelIdentity
from steerx.vectors import llama_cpp
from steerx.vectors.composition import Component, Dropped

if TYPE_CHECKING:
    from steerx.vectors.vector import SteeringVector

KIND = "vector"
FORMAT_VERSION = 2  # it adds mode, positions and threshold, and is written only where they are used


def state_of(vector: SteeringVector) -> State:
    settings = {
        "strength": vector.strength,
        "identity": vector.identity and asdict(vector.identity),
        "composition": [asdict(row) for row in vector.composition],
        "dropped": [asdict(row) for row in vector.dropped],
        **options_of(vector),
    }
    return State(llama_cpp.named(vector.directions), settings)


def options_of(vector: SteeringVector) -> dict[str, Any]:
    """The vector's options as JSON holds them."""
    options: dict[str, Any] = json.loads(json.dumps(vector.options))
    return options


def write_gguf(path: storage.StrPath, vector: SteeringVector) -> None:
    if vector.options:
        raise ValueError(
            f"GGUF holds only vectors that are added at every position, but this one has {vector.options}; "
            "save it as .safetensors"
        )
    scaled = (vector.strength * vector).directions
    llama_cpp.write(path, scaled, vector.identity.model_type if vector.identity else None)


def read_fields(path: storage.StrPath) -> dict[str, Any]:
    """The arguments of `SteeringVector`. The content decides the format, whatever the suffix."""
    path = storage.control_file(path)
    if storage.is_gguf(path):
        directions, model_type = llama_cpp.read(path)
        return {"directions": directions, "identity": model_type and ModelIdentity(model_type)}
    if not storage.is_safetensors(path):
        advice = f". {storage.BARE_TENSOR_ADVICE}" if Path(path).suffix in (".pt", ".pth") else ""
        raise ValueError(f"it is truncated, or neither a steerx vector nor a GGUF control vector{advice}")
    return fields_of(State(*storage.load(path, KIND, FORMAT_VERSION)))


def fields_of(state: State) -> dict[str, Any]:
    tensors, settings = state.tensors, state.settings
    threshold = settings.get("threshold")
    return {
        "directions": {llama_cpp.block_of(name): tensor for name, tensor in tensors.items()},
        "strength": settings["strength"],
        "identity": None if settings["identity"] is None else ModelIdentity(**settings["identity"]),
        "composition": [Component(**row) for row in settings["composition"]],
        "dropped": [Dropped(**row) for row in settings["dropped"]],
        "mode": settings.get("mode", "add"),
        "positions": settings.get("positions", "all"),
        "threshold": None if threshold is None else {int(block): t for block, t in dict(threshold).items()},
    }
