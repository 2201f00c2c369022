"""Reading saved controls without a transformers model, and refusing those that vLLM cannot run."""

from __future__ import annotations

import hashlib
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

import steerx
from steerx._support.arguments import check_count, checked_number
from steerx.controls import Call, State
from steerx.controls.loading import describe, file_of, read
from steerx.heads.head import Head
from steerx.hf.identity import ModelIdentity
from steerx.hf.sites import Site
from steerx.hooks.steering import Steering
from steerx.ops import checks
from steerx.serving.catalogue import Catalogue
from steerx.serving.limits import Limits
from steerx.serving.vllm.plan import Entry, Plan
from steerx.vectors import SteeringVector

_LIMITS = {"max_strength": "strength", "max_controls": "stack", "max_body_bytes": "body_bytes"}
_SETTINGS = ["controls", *_LIMITS, "allow_transfer"]


@dataclass(frozen=True, eq=False)
class Saved:
    """A vector's steering or a head, with what it needs of a model."""

    entry: Entry
    control: Steering | Head
    made_for: ModelIdentity | None
    width: int
    sites: Sequence[Site] = ()


class _Described(Call):
    """Takes down what a control asks for. The model is checked later, when its files are at hand."""

    def check(
        self, made_for: ModelIdentity | None, what: str, width: int, sites: Sequence[Site] = ()
    ) -> None:
        pass


def read_settings(settings: Any) -> tuple[dict[str, Saved], dict[str, Any], bool]:
    """The controls, the arguments of `Limits` and ``allow_transfer``, from what a user gave vLLM."""
    paths = settings.get("controls") if isinstance(settings, Mapping) else None
    if not isinstance(paths, Mapping) or not all(isinstance(text, str) for text in (*paths, *paths.values())):
        raise ValueError('steerx\'s settings must be like {"controls": {"french": "./french"}}')
    if unknown := settings.keys() - _SETTINGS:
        raise ValueError(f"steerx has no setting {min(unknown)!r}; it has {', '.join(_SETTINGS)}")
    checked_number("max_strength", settings.get("max_strength", 1))
    for name in "max_controls", "max_body_bytes":
        check_count(name, settings.get(name, 1), 1)
    checks.flag("allow_transfer", allow_transfer := settings.get("allow_transfer", False))
    limits = {own: settings[name] for name, own in _LIMITS.items() if name in settings}
    Limits(**limits)
    return {name: read_control(path) for name, path in paths.items()}, limits, allow_transfer


def plan_for(base: str, controls: Mapping[str, Saved], limits: Mapping[str, Any], transfer: bool) -> Plan:
    entries: dict[str, Any] = {name: saved.entry for name, saved in controls.items()}
    Catalogue(base, entries)  # checks the names
    return Plan(steerx.__version__, base, entries, limits, transfer)


def read_again(plan: Plan) -> dict[str, Saved]:
    """The plan's controls, in another of the engine's processes."""
    controls = {name: read_control(entry["path"]) for name, entry in plan.controls.items()}
    for name, saved in controls.items():
        if saved.entry != plan.controls[name]:
            raise ValueError(f"{saved.entry['path']} is not the file that the engine was configured with")
    return controls


def read_control(path: str) -> Saved:
    file = file_of(path).absolute()
    describe(file)  # raises for a damaged file. The kind that it gives for a gate is the inner control's
    kind, state = read(file)
    if kind in ("gate", "only"):
        raise ValueError(
            f"{path} acts only on some prompts or parts of a reply, which vLLM cannot tell apart; "
            "serve it without --engine vllm"
        )
    if kind not in ("vector", "head"):
        out = shlex.quote(f"{Path(path).with_suffix('')}-fast")
        raise ValueError(
            f"{path} is neither a vector nor a value head, and vLLM cannot run the forwards for its "
            f"candidates. Make a head that imitates it: steerx distill {shlex.quote(path)} --out {out}"
        )
    digest = hashlib.sha256(file.read_bytes()).hexdigest()
    entry = Entry(path=str(file), digest=digest, kind=kind, strength=1, mode="add", follows_prompt=False)
    return _vector(entry) if kind == "vector" else _head(entry, state)


def _vector(entry: Entry) -> Saved:
    vector, call = SteeringVector.load(entry["path"]), _Described(None)
    vector.attach(call, torch.tensor(vector.strength))
    (steering,) = call.steerings
    positions = steering.positions
    entry["strength"], entry["mode"] = vector.strength, vector.mode
    entry["follows_prompt"] = positions != "all" if isinstance(positions, str) else min(positions) < 0
    sites = [Site("block_output", edit.block) for edit in steering.edits]
    return Saved(entry, steering, vector.identity, vector.width, sites)


def _head(entry: Entry, state: State) -> Saved:
    head = Head.from_file(state.tensors, state.settings)
    entry["strength"] = float(state.settings["strength"])
    return Saved(entry, head, ModelIdentity(**state.settings["identity"]), len(head.weight))
