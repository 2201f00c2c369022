"""From the kind that a file names to the class that reads it."""

from __future__ import annotations

from importlib.metadata import entry_points
from pkgutil import resolve_name
from typing import Any

from steerx.controls.state import State

# What restores each of steerx's own kinds. By name, so that only the one that a file needs is imported.
_OWN_KINDS = {
    "gate": "steerx.gates.prompts:Gate",
    "head": "steerx.heads.processor:ValueHead",
    "only": "steerx.gates.parts:Only",
    "probe": "steerx.processors.restoring:ProbeFile",
    "processor": "steerx.processors.restoring:ProcessorFile",
    "vector": "steerx.vectors:SteeringVector",
}

defined_kinds: dict[str, Any] = {}  # the subclasses of Control that have been imported


def class_of(kind: str) -> Any:
    """What has ``format_version``, ``restore`` and ``summary`` for files of that kind."""
    if kind in _OWN_KINDS:
        return resolve_name(_OWN_KINDS[kind])
    if kind in defined_kinds:
        return defined_kinds[kind]
    for entry in entry_points(group="steerx.controls", name=kind):
        return entry.load()
    raise ValueError(f"its kind {kind!r} is unknown; upgrade steerx, or install the package that defines it")


def description_of(kind: str, state: State) -> dict[str, Any]:
    usual: dict[str, Any] = {"kind": kind, "settings": {}, "model": None, "composition": [], "dropped": []}
    return {**usual, **class_of(kind).summary(state)}
