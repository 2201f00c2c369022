"""The file of a `ValueGuidance`: its settings, and its value as far as that is data."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from steerx import storage
from steerx.hf.identity import ModelIdentity, identify
from steerx.ops.checks import FLOAT_DTYPES, INDEX_DTYPES
from steerx.probe import Probe
from steerx.probe import files as probe_files
from steerx.scorers import ClassifierValue, PrefixScorer, RewardValue
from steerx.scorers import files as scorer_files
from steerx.values import MarginValue

KIND = "processor"
FORMAT_VERSION = 1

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


def write(path: storage.StrPath, guidance: Any) -> None:
    method, value = type(guidance), guidance.value
    if method.__module__ not in ("steerx.guidance", "steerx.methods"):
        raise TypeError(f"{method.__name__} is a subclass, whose code a file cannot hold")
    file = storage.control_file(path, create=True)
    kind = next((name for name, (known, _) in VALUES.items() if type(value) is known), "function")
    identity, probe, scorer = guidance.identity, None, None
    if kind == "margin":
        identity, probe = identify(value.stack.model), value.probe
    elif kind != "function":
        scorer = scorer_files.record(value.scorer, _folder_of(file))
        probe = value.scorer.model.probe if isinstance(value.scorer.model, PrefixScorer) else None
    tensors = {} if probe is None else {"weight": probe.weight}
    settings = {name: getattr(guidance, name) for name in _SETTINGS}
    if isinstance(guidance.beta, Tensor):
        tensors["beta"], settings["beta"] = guidance.beta, None
    else:
        settings["beta"] = float(guidance.beta)
    entries = {
        "method": method.__name__,
        "settings": settings,
        "identity": identity and asdict(identity),
        "value": kind,
        "options": {name: getattr(value, name) for name in VALUES[kind][1]},
        "probe": probe and probe_files.settings_of(probe),
        "scorer": scorer and asdict(scorer),
    }
    storage.save(file, KIND, FORMAT_VERSION, tensors, entries)


def read(path: Path) -> SavedGuidance:
    """Call it inside `storage.reading`."""
    tensors, entries = storage.load(path, KIND, FORMAT_VERSION)
    kind, identity, probe, scorer = (entries[name] for name in ("value", "identity", "probe", "scorer"))
    if kind not in VALUES:
        raise ValueError(f"its value is of the unknown kind {kind!r}")
    settings = {name: entries["settings"][name] for name in _SETTINGS}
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


def restore_value(
    saved: SavedGuidance, path: Path, model: Any, tokenizer: Any, scorer: Any, allow_transfer: bool
) -> Any:
    """A margin's or a scorer's value, for a model that has been checked against ``saved.identity``."""
    make = VALUES[saved.value][0]
    if saved.scorer is None:
        return make(model, saved.probe, allow_transfer=True, **saved.options)
    if tokenizer is None:
        raise TypeError("its scorer reads text, so pass the model's tokenizer too")
    generator = model, tokenizer
    found = scorer_files.restore(
        saved.scorer, saved.probe, _folder_of(path), generator, scorer, allow_transfer
    )
    return make(tokenizer, found, **saved.options)


def _folder_of(file: storage.StrPath) -> Path:
    return Path(file).resolve().parent
