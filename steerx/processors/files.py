"""The file of a `ValueGuidance`: its settings, and its value as far as that is data."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from typing import Any

from torch import Tensor

from steerx._support import storage
from steerx.controls import State, Target
from steerx.hf.identity import ModelIdentity, identify
from steerx.ops.checks import FLOAT_DTYPES, INDEX_DTYPES
from steerx.probe import Probe
from steerx.probe import files as probe_files
from steerx.processors.margins import MarginValue
from steerx.scorers import ClassifierValue, PrefixScorer, RewardValue
from steerx.scorers import files as scorer_files

_SETTINGS = ("beta", "top_k", "top_p", "max_candidates", "normalize", "invert", "mask_non_candidates")
_TEXT_OPTIONS = ("include_prompt", "chat", "chunk_size")
# Each kind of value, with its class and the options that it keeps. Any other callable is a "function".
VALUES: dict[str, tuple[Any, tuple[str, ...]]] = {
    "margin": (MarginValue, ("chunk_size",)),
    "classifier": (ClassifierValue, (*_TEXT_OPTIONS, "invert")),
    "reward": (RewardValue, (*_TEXT_OPTIONS, "probability")),
    "function": (None, ()),
}


@dataclass(frozen=True, eq=False)
class SavedGuidance:
    method: str  # the class's name
    settings: dict  # the arguments of ValueGuidance
    identity: ModelIdentity | None
    value: str  # a key of VALUES
    options: dict  # the value's arguments
    probe: Probe | None  # a margin's, or a prefix scorer's
    scorer: scorer_files.SavedScorer | None

    def __post_init__(self) -> None:
        storage.check_fields(self)


def state_of(guidance: Any) -> State:
    method, value = type(guidance), guidance.value
    if method.__module__ not in ("steerx.processors.guidance", "steerx.processors.methods"):
        raise TypeError(f"{method.__name__} is a subclass, whose code a file cannot hold")
    kind = next((name for name, (known, _) in VALUES.items() if type(value) is known), "function")
    identity, probe, scorer = guidance.identity, None, None
    if kind == "margin":
        identity, probe = identify(value.stack.model), value.probe
    elif kind != "function":
        scorer = scorer_files.record(value.scorer)
        probe = value.scorer.model.probe if isinstance(value.scorer.model, PrefixScorer) else None
    tensors = {} if probe is None else {"weight": probe.weight}
    settings = {name: getattr(guidance, name) for name in _SETTINGS}
    if isinstance(guidance.beta, Tensor):
        tensors["beta"], settings["beta"] = guidance.beta, None
    else:
        settings["beta"] = float(guidance.beta)
    if guidance.shortlist is not None:
        settings["shortlist"] = guidance.shortlist
    entries = {
        "method": method.__name__,
        "settings": settings,
        "identity": identity and asdict(identity),
        "value": kind,
        "options": {name: getattr(value, name) for name in VALUES[kind][1]},
        "probe": probe and probe_files.settings_of(probe),
        "scorer": scorer and asdict(scorer),
    }
    return State(tensors, entries)


def from_state(state: State) -> SavedGuidance:
    tensors, entries = state.tensors, state.settings
    kind, identity, probe, scorer = (entries[name] for name in ("value", "identity", "probe", "scorer"))
    if kind not in VALUES:
        raise ValueError(f"its value is of the unknown kind {kind!r}")
    settings = {name: entries["settings"][name] for name in _SETTINGS}
    if "shortlist" in entries["settings"]:
        settings["shortlist"] = entries["settings"]["shortlist"]
    if settings["beta"] is None:
        beta = tensors["beta"]
        settings["beta"] = beta if beta.dtype in (*FLOAT_DTYPES, *INDEX_DTYPES) else beta.float()
    return SavedGuidance(
        entries["method"],
        settings,
        None if identity is None else ModelIdentity(**identity),
        kind,
        {name: entries["options"][name] for name in VALUES[kind][1]},
        None if probe is None else Probe(**probe_files.fields_of(tensors, probe)),
        scorer_files.SavedScorer(**scorer) if kind in ("classifier", "reward") else None,
    )


def restore_value(saved: SavedGuidance, target: Target) -> Any:
    """A margin's or a scorer's value, for a model that has been checked against ``saved.identity``."""
    make, model, tokenizer = VALUES[saved.value][0], target.model, target.tokenizer
    if saved.scorer is None:
        return make(model, saved.probe, allow_transfer=True, **saved.options)
    if tokenizer is None:
        raise TypeError("its scorer reads text, so pass the model's tokenizer too")
    generator = model, tokenizer
    found = scorer_files.restore(
        saved.scorer, saved.probe, target.folder, generator, target.scorer, target.allow_transfer
    )
    return make(tokenizer, found, **saved.options)
