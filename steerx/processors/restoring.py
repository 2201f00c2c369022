"""From the file of a processor or of a probe to a processor."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from torch import Tensor

from steerx.candidates.step import Value
from steerx.controls import State, Target
from steerx.hf.generators import check_generator, identify_generator
from steerx.hf.identity import summary_of
from steerx.probe import Probe
from steerx.probe import files as probe_files
from steerx.processors import files
from steerx.processors.guidance import ValueGuidance
from steerx.processors.methods import ARGS, FUDGE, RAD, SASA

_METHODS = {method.__name__: method for method in (ValueGuidance, SASA, FUDGE, ARGS, RAD)}


class ProcessorFile:
    format_version = ValueGuidance.format_version

    @staticmethod
    def restore(state: State, target: Target) -> ValueGuidance:
        saved, model = _checked(state), target.model
        target.check_extras(scorer=saved.scorer is not None, value=saved.value == "function")
        check_generator(model, saved.identity, target.allow_transfer)
        guidance = _guidance(
            saved, files.restore_value(saved, target) if target.value is None else target.value
        )
        if saved.identity:
            guidance.identity = identify_generator(model)
        return guidance

    @staticmethod
    def summary(state: State) -> dict[str, Any]:
        saved = _checked(state)
        beta, scorer = saved.settings["beta"], saved.scorer
        settings = {
            **saved.settings,
            "beta": beta.tolist() if isinstance(beta, Tensor) else beta,
            "value": {"kind": saved.value, **saved.options},
        }
        if saved.probe:
            settings["probe"] = _probe_settings(saved.probe)
        if scorer:
            settings["scorer"] = {"name": scorer.name, "label": scorer.label, "returns": scorer.returns}
        return {"kind": saved.method, "settings": settings, "model": summary_of(saved.identity)}


class ProbeFile:
    """A bare probe steers as `SASA` with its defaults."""

    format_version = probe_files.FORMAT_VERSION

    @staticmethod
    def foreign_state(path: Path) -> State:
        probe = Probe(**probe_files.read_fields(path))
        return State({"weight": probe.weight}, probe_files.settings_of(probe))

    @staticmethod
    def restore(state: State, target: Target) -> SASA:
        target.check_extras()
        return SASA(target.model, _probe(state), allow_transfer=target.allow_transfer)

    @staticmethod
    def summary(state: State) -> dict[str, Any]:
        probe = _probe(state)
        return {"settings": _probe_settings(probe), "model": summary_of(probe.identity)}


def _checked(state: State) -> files.SavedGuidance:
    saved = files.from_state(state)
    if saved.method not in _METHODS:
        raise ValueError(f"its method {saved.method!r} is unknown; upgrade steerx")
    _guidance(saved, lambda step: step.candidate_ids)  # checks the settings before any scorer is downloaded
    return saved


def _guidance(saved: files.SavedGuidance, value: Value) -> ValueGuidance:
    # A preset only chooses arguments, and the file has those as they were when it was saved.
    guidance = object.__new__(_METHODS[saved.method])
    ValueGuidance.__init__(guidance, value, **saved.settings)
    return guidance


def _probe(state: State) -> Probe:
    return Probe(**probe_files.fields_of(state.tensors, state.settings))


def _probe_settings(probe: Probe) -> dict[str, Any]:
    settings = {**probe_files.settings_of(probe), "width": len(probe.weight)}
    return {name: value for name, value in settings.items() if name not in ("identity", "user_turn")}
