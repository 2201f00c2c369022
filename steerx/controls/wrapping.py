"""Controls that hold another one, and change where it acts."""

from __future__ import annotations

from abc import abstractmethod
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

from steerx._support import storage
from steerx.controls.control import Control, check_control
from steerx.controls.kinds import class_of
from steerx.controls.state import State, Target

Self = TypeVar("Self", bound="Wrapper")

_INNER = "control."  # begins the names of the inner control's tensors


@dataclass(frozen=True, eq=False, repr=False)
class Wrapper(Control):
    """It has the inner control's strength, and is saved in one file with it."""

    control: Control

    def __post_init__(self) -> None:
        check_control(self.control)

    @property
    def strength(self) -> float:  # type: ignore[override]
        return self.control.strength

    def with_strength(self: Self, strength: float) -> Self:
        return replace(self, control=self.control.with_strength(strength))

    @abstractmethod
    def own_state(self) -> State:
        """What to save beside the inner control."""

    @classmethod
    @abstractmethod
    def around(cls, control: Control, own: State, target: Target) -> Control:
        """The wrapper that gave ``own``, around the restored inner ``control``."""

    @classmethod
    def own_summary(cls, own: State) -> dict[str, Any]:
        return own.settings

    def state(self, folder: Path) -> State:
        inner, own = self.control.state(folder), self.own_state()
        header = {"kind": self.control.kind, "format_version": self.control.format_version}
        return State(
            {**own.tensors, **{_INNER + name: tensor for name, tensor in inner.tensors.items()}},
            {"own": own.settings, "control": {**header, "settings": inner.settings}},
        )

    @classmethod
    def restore(cls, state: State, target: Target) -> Control:
        kind, inner, own = _parts(state)
        return cls.around(class_of(kind).restore(inner, target), own, target)

    @classmethod
    def summary(cls, state: State) -> dict[str, Any]:
        """The inner control's, with one more setting under the wrapper's kind."""
        kind, inner, own = _parts(state)
        found = {"kind": kind, **class_of(kind).summary(inner)}
        return {**found, "settings": {**found["settings"], cls.kind: cls.own_summary(own)}}


def _parts(state: State) -> tuple[str, State, State]:
    """The inner control's kind and state, and the wrapper's own state."""
    header = state.settings["control"]
    storage.check_version(header["format_version"], class_of(header["kind"]).format_version)
    inner = {name.removeprefix(_INNER): t for name, t in state.tensors.items() if name.startswith(_INNER)}
    own = {name: tensor for name, tensor in state.tensors.items() if not name.startswith(_INNER)}
    return header["kind"], State(inner, header["settings"]), State(own, state.settings["own"])
