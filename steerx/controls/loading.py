"""Loading and describing any saved control."""

from __future__ import annotations

from importlib.metadata import entry_points
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from steerx._support import storage
from steerx.controls.control import Control, defined_kinds
from steerx.controls.state import State, Target
from steerx.hf.structure import unwrapped
from steerx.ops import checks

# What restores each of steerx's own kinds. By name, so that only the one that a file needs is imported.
_OWN_KINDS = {
    "head": "steerx.heads.processor:ValueHead",
    "probe": "steerx.processors.restoring:ProbeFile",
    "processor": "steerx.processors.restoring:ProcessorFile",
    "vector": "steerx.vectors:SteeringVector",
}


def load(
    path: storage.StrPath,
    model: Any,
    tokenizer: Any = None,
    *,
    scorer: Any = None,
    value: Any = None,
    allow_transfer: bool = False,
) -> Control:
    """The control that was saved at ``path``, ready for ``model``. No code in the file is run.

    Args:
        path: a control's file, a folder that holds control.safetensors, a GGUF control vector, or anything
            that `Probe.load` reads, which gives `SASA` with its defaults.
        tokenizer: the model's. Only a control with a scorer needs it.
        scorer: the control's scorer, if that is a function or a model that cannot be loaded by name.
        value: the value of a `ValueGuidance`, if that is a function of your own.
        allow_transfer: accept another ``model``, or another ``scorer``, than the control was saved with.
    """
    checks.flag("allow_transfer", allow_transfer)
    unwrapped(model)  # a wrong argument is not the file's fault
    file = _file(path)
    with storage.reading(file, "control"):
        kind, state = read(file)
        target = Target(model, tokenizer, file.resolve().parent, scorer, value, allow_transfer)
        control: Control = class_of(kind).restore(state, target)
        return control


def describe(path: storage.StrPath) -> dict[str, Any]:
    """What `load` would find at ``path``, as plain values that JSON can hold. No model is needed.

    The keys are "kind" ("probe", "vector", or a processor's class, such as "SASA"), "settings", "model"
    (its name, type and depth, or None), and a vector's "composition" and "dropped" latents.
    """
    file = _file(path)
    with storage.reading(file, "control"):
        kind, state = read(file)
        usual: dict[str, Any] = {
            "kind": kind,
            "settings": {},
            "model": None,
            "composition": [],
            "dropped": [],
        }
        return {**usual, **class_of(kind).summary(state)}


def class_of(kind: str) -> Any:
    """What has ``format_version``, ``restore`` and ``summary`` for files of that kind."""
    if kind in _OWN_KINDS:
        return resolve_name(_OWN_KINDS[kind])
    if kind in defined_kinds:
        return defined_kinds[kind]
    for entry in entry_points(group="steerx.controls", name=kind):
        return entry.load()
    raise ValueError(f"its kind {kind!r} is unknown; upgrade steerx, or install the package that defines it")


def read(file: Path) -> tuple[str, State]:
    """The kind and the state in a file of steerx's, or of another tool's."""
    if file.is_file() and storage.is_safetensors(file):
        kind = storage.kind_of(file)
        tensors, settings = storage.load(file, kind, class_of(kind).format_version)
        del settings["kind"], settings["format_version"]
        return kind, State(tensors, settings)
    if file.is_file() and storage.is_gguf(file):
        kind = "vector"
    elif file.is_dir() or file.suffix in (".probe", ".pt"):
        kind = "probe"
    else:
        raise ValueError("it is truncated, or no steerx file, GGUF control vector or steerability probe")
    return kind, class_of(kind).foreign_state(file)


def _file(path: storage.StrPath) -> Path:
    file = Path(storage.control_file(path))
    if Path(path).is_dir() and not file.exists():
        if (Path(path) / "probe.json").exists():
            return Path(path)
        raise FileNotFoundError(
            f"{path} holds no control: it has neither {storage.CONTROL_FILE} nor probe.json"
        )
    file.stat()  # raises the system's own error for a missing file
    return file
