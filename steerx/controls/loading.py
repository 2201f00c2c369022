"""Loading and describing any saved control."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from steerx._support import storage
from steerx.controls.control import Control
from steerx.controls.kinds import class_of, description_of
from steerx.controls.state import State, Target
from steerx.hf import hub
from steerx.hf.structure import unwrapped
from steerx.ops import checks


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

    For SASA on a side model, pass that model.

    A file keeps a probe, a vector or a head whole. Of a scorer it keeps the name, dtype and label, and a
    digest of its weights, labels and tokenizer; a scorer that differs is refused. A `PrefixScorer` keeps its
    probe too, and the generating model is not loaded twice. A scoring model that was changed in memory must
    be passed as ``scorer``.

    Args:
        path: a control's file, a folder that holds control.safetensors, a GGUF control vector, or anything
            that `Probe.load` reads, which gives `SASA` with its defaults. A str "owner/name", perhaps with
            "@revision", is a hub id, unless the working directory has something called "owner".
        tokenizer: the model's. Only a control with a scorer needs it.
        scorer: the control's scorer, if that is a function or a model that cannot be loaded by name.
        value: the value of a `ValueGuidance`, if that is a function of your own.
        allow_transfer: accept another ``model``, or another ``scorer``, than the control was saved with.
    """
    checks.flag("allow_transfer", allow_transfer)
    unwrapped(model)  # a wrong argument is not the file's fault
    file = file_of(path)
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
    file = file_of(path)
    with storage.reading(file, "control"):
        return description_of(*read(file))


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


def file_of(path: storage.StrPath) -> Path:
    """What `read` takes, for anything that `load` takes."""
    if hub.names_hub(path):
        return hub.fetch(str(path))
    file = Path(storage.control_file(path))
    if Path(path).is_dir() and not file.exists():
        if (Path(path) / "probe.json").exists():
            return Path(path)
        raise FileNotFoundError(
            f"{path} holds no control: it has neither {storage.CONTROL_FILE} nor probe.json"
        )
    file.stat()  # raises the system's own error for a missing file
    return file
