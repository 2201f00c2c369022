"""The controls that a server loaded at its start. A request can name these, and nothing else."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from steerx.serving.errors import RequestError
from steerx.serving.limits import Limits
from steerx.serving.names import Choice, check_name, parse_model

if TYPE_CHECKING:
    from steerx.controls import Control


@dataclass(frozen=True, eq=False)
class Catalogue:
    base: str  # the model name that asks for no steering
    controls: Mapping[str, Control]
    limits: Limits = field(default_factory=Limits)

    def __post_init__(self) -> None:
        for name in self.controls:
            check_name(name)
        if self.base in self.controls:
            raise ValueError(f"{self.base} is the model's name, so a control needs another: NAME=PATH")

    @property
    def names(self) -> list[str]:
        return [self.base, *self.controls]

    def choices(self, model: str) -> tuple[Choice, ...]:
        return parse_model(model, self.base, self.controls, self.limits)

    def resolve(self, model: str) -> list[Control]:
        """The controls that ``model`` names, each at the strength that it asks for."""
        chosen = [(self.controls[name], factor) for name, factor in self.choices(model)]
        try:
            return [control.with_strength(factor * float(control.strength)) for control, factor in chosen]
        except ValueError as error:
            raise RequestError(str(error), "model") from error


def named_sources(arguments: Iterable[str]) -> dict[str, str]:
    """Where each control is, from arguments ``NAME=PATH``. A bare path is named after its file or folder."""
    sources: dict[str, str] = {}
    for argument in arguments:
        name, equals, source = argument.partition("=")
        if not equals or Path(argument).exists():
            name, source = _default_name(argument), argument
        check_name(name)
        if not source:
            raise ValueError(f"the control {name} has no path; write {name}=PATH")
        if name in sources:
            raise ValueError(f"two controls are called {name}; name them with NAME=PATH")
        sources[name] = source
    return sources


def base_name(model: str) -> str:
    """What clients call the model: its hub id, or its folder's name without the path to it."""
    return Path(model).resolve().name if Path(model).exists() else model


def _default_name(source: str) -> str:
    path = Path(source).absolute()
    return path.stem if path.is_file() else path.resolve().name
