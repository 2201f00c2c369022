"""A vector's fields in steerx's own file, and the choice between that and GGUF."""

from __future__ import annotations

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from steerx import storage
from steerx.hf.identity import ModelIdentity
from steerx.vectors import llama_cpp
from steerx.vectors.composition import Component, Dropped

if TYPE_CHECKING:
    from steerx.vectors.vector import SteeringVector

KIND = "vector"
FORMAT_VERSION = 1


def write(path: storage.StrPath, vector: SteeringVector) -> None:
    path = storage.control_file(path, create=True)
    if Path(path).suffix.lower() == ".gguf":
        scaled = (vector.strength * vector).directions
        llama_cpp.write(path, scaled, vector.identity.model_type if vector.identity else None)
        return
    settings = {
        "strength": vector.strength,
        "identity": vector.identity and asdict(vector.identity),
        "composition": [asdict(row) for row in vector.composition],
        "dropped": [asdict(row) for row in vector.dropped],
    }
    storage.save(path, KIND, FORMAT_VERSION, llama_cpp.named(vector.directions), settings)


def read_fields(path: storage.StrPath) -> dict[str, Any]:
    """The arguments of `SteeringVector`. The content decides the format, whatever the suffix."""
    path = storage.control_file(path)
    if llama_cpp.is_gguf(path):
        directions, model_type = llama_cpp.read(path)
        return {"directions": directions, "identity": model_type and ModelIdentity(model_type)}
    if not storage.is_safetensors(path):
        raise ValueError("it is truncated, or neither a steerx vector nor a GGUF control vector")
    tensors, settings = storage.load(path, KIND, FORMAT_VERSION)
    return {
        "directions": {llama_cpp.block_of(name): tensor for name, tensor in tensors.items()},
        "strength": settings["strength"],
        "identity": None if settings["identity"] is None else ModelIdentity(**settings["identity"]),
        "composition": [Component(**row) for row in settings["composition"]],
        "dropped": [Dropped(**row) for row in settings["dropped"]],
    }
