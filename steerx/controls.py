"""Loading and describing any saved control."""

from __future__ import annotations

from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from torch import Tensor

from steerx import guidance_file, storage
from steerx.guidance import ValueGuidance
from steerx.guidance_file import SavedGuidance
from steerx.hf.identity import check_model, identify
from steerx.hf.structure import text_stack
from steerx.methods import ARGS, FUDGE, RAD, SASA
from steerx.ops import checks
from steerx.probe import Probe
from steerx.probe import files as probe_files
from steerx.storage import CONTROL_FILE
from steerx.values import Value
from steerx.vectors import SteeringVector, llama_cpp
from steerx.vectors import files as vector_files

__all__ = ["CONTROL_FILE", "describe", "load"]

_METHODS = {method.__name__: method for method in (ValueGuidance, SASA, FUDGE, ARGS, RAD)}


def load(
    path: storage.StrPath,
    model: Any,
    tokenizer: Any = None,
    *,
    scorer: Any = None,
    value: Value | None = None,
    allow_transfer: bool = False,
) -> ValueGuidance | SteeringVector:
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
    width = text_stack(model).width
    file = _file(path)
    with storage.reading(file, "control"):
        saved = _read(file)
        is_guidance = isinstance(saved, SavedGuidance)
        if scorer is not None and not (is_guidance and saved.scorer):
            raise ValueError("it has no scorer, so leave scorer= out")
        if (value is not None) != (is_guidance and saved.value == "function"):
            raise ValueError(
                "its value is a Python function, which a file cannot hold; pass it again as value="
                if value is None
                else "its value is not a function of your own, so leave value= out"
            )
        if isinstance(saved, Probe):
            return SASA(model, saved, allow_transfer=allow_transfer)
        if isinstance(saved, SteeringVector):
            saved.check_model(model, allow_transfer)
            return replace(saved, identity=identify(model)) if allow_transfer else saved
        check_model(
            model, saved.identity, what="control", width=width, sites=(), allow_transfer=allow_transfer
        )
        if value is None:
            value = guidance_file.restore_value(saved, file, model, tokenizer, scorer, allow_transfer)
        guidance = _guidance(saved, value)
        if saved.identity:
            guidance.identity = identify(model)
        return guidance


def describe(path: storage.StrPath) -> dict[str, Any]:
    """What `load` would find at ``path``, as plain values that JSON can hold. No model is needed.

    The keys are "kind" ("probe", "vector", or a processor's class, such as "SASA"), "settings", "model"
    (its name, type and depth, or None), and a vector's "composition" and "dropped" latents.
    """
    file = _file(path)
    with storage.reading(file, "control"):
        saved = _read(file)
    rows: dict[str, Any] = {"composition": [], "dropped": []}
    if isinstance(saved, Probe):
        kind, settings = "probe", _probe_settings(saved)
    elif isinstance(saved, SteeringVector):
        kind = "vector"
        settings = {"strength": saved.strength, "blocks": list(saved.directions), "width": saved.width}
        rows = {
            name: [{**asdict(r), "tokens": list(r.tokens)} for r in getattr(saved, name)] for name in rows
        }
    else:
        kind, settings = saved.method, _guidance_settings(saved)
    made_for = saved.identity
    model = made_for and {"name": made_for.name, "type": made_for.model_type, "depth": made_for.depth}
    return {"kind": kind, "settings": settings, "model": model, **rows}


def _file(path: storage.StrPath) -> Path:
    file = Path(storage.control_file(path))
    if Path(path).is_dir() and not file.exists():
        if (Path(path) / "probe.json").exists():
            return Path(path)
        raise FileNotFoundError(f"{path} holds no control: it has neither {CONTROL_FILE} nor probe.json")
    return file


def _read(file: Path) -> Any:
    """A Probe, a SteeringVector or a SavedGuidance."""
    kind = None
    if not file.is_dir():
        if storage.is_safetensors(file):
            kind = storage.kind_of(file)
        elif llama_cpp.is_gguf(file):
            kind = vector_files.KIND
        elif file.suffix not in (".probe", ".pt"):
            raise ValueError("it is truncated, or no steerx file, GGUF control vector or steerability probe")
    if kind == vector_files.KIND:
        return SteeringVector(**vector_files.read_fields(file))
    if kind in (None, probe_files.KIND):
        return Probe(**probe_files.read_fields(file))
    if kind != guidance_file.KIND:
        raise ValueError(f"its kind {kind!r} is unknown; upgrade steerx")
    saved = guidance_file.read(file)
    if saved.method not in _METHODS:
        raise ValueError(f"its method {saved.method!r} is unknown; upgrade steerx")
    _guidance(saved, lambda step: step.candidate_ids)  # checks the settings before any scorer is downloaded
    return saved


def _guidance(saved: SavedGuidance, value: Value) -> ValueGuidance:
    # A preset only chooses arguments, and the file has those as they were when it was saved.
    guidance = object.__new__(_METHODS[saved.method])
    ValueGuidance.__init__(guidance, value, **saved.settings)
    return guidance


def _probe_settings(probe: Probe) -> dict[str, Any]:
    settings = {**probe_files.settings_of(probe), "width": len(probe.weight)}
    del settings["identity"]
    return settings


def _guidance_settings(saved: SavedGuidance) -> dict[str, Any]:
    beta, scorer = saved.settings["beta"], saved.scorer
    return {
        **saved.settings,
        "beta": beta.tolist() if isinstance(beta, Tensor) else beta,
        "value": {"kind": saved.value, **saved.options},
        **({"probe": _probe_settings(saved.probe)} if saved.probe else {}),
        **(
            {"scorer": {"name": scorer.name, "label": scorer.label, "returns": scorer.returns}}
            if scorer
            else {}
        ),
    }
