"""What an engine serves, as plain values that travel to each of its processes in vLLM's config."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, TypedDict

import torch

from steerx.serving.errors import RequestError
from steerx.serving.limits import Limits
from steerx.serving.names import parse_model
from steerx.serving.vllm import KEY, asks, settings_in
from steerx.vectors import modes

_SALT = "steerx-"


class Entry(TypedDict):
    """All that admitting a request needs to know of a control."""

    path: str
    digest: str  # of its file
    kind: str  # "vector" or "head"
    strength: float
    mode: modes.Mode
    follows_prompt: bool  # whether the positions that it edits depend on where the prompt ends


class Chosen(NamedTuple):
    name: str
    strength: float


@dataclass(frozen=True)
class Plan:
    """vLLM makes the key of its compile cache from these values too, so no other plan's graph is reused."""

    version: str  # steerx's
    base: str
    controls: Mapping[str, Entry]
    limits: Mapping[str, Any]  # arguments of `Limits`
    allow_transfer: bool

    @classmethod
    def of(cls, config: Any) -> Plan | None:
        """The plan in a ``VllmConfig``, if the plugin has put one there."""
        settings = settings_in(config.additional_config)
        return cls(**settings) if isinstance(settings, dict) and "version" in settings else None

    def names(self, kind: str) -> list[str]:
        return [name for name, entry in self.controls.items() if entry["kind"] == kind]

    def places(self, kind: str) -> int:
        """How many controls of that kind one request can stack."""
        return min(Limits(**self.limits).stack, len(self.names(kind)))

    def chosen(self, model: object) -> list[Chosen]:
        """What a model name asks for, in order. It raises for anything that a worker could not run."""
        if not isinstance(model, str):
            raise RequestError(f"{KEY} must be a name such as 'french:0.5', got {type(model).__name__}", KEY)
        found = []
        for name, factor in parse_model(model, self.base, self.controls, Limits(**self.limits)):
            entry = self.controls[name]
            strength = torch.tensor(factor * entry["strength"], dtype=torch.float32, device="cpu")
            try:
                modes.check_strength(entry["mode"], strength)
            except ValueError as error:
                raise RequestError(f"{name}: {error}", "model") from None
            if not strength.isfinite():
                raise RequestError(f"the strength of {name} is too large for float32", "model")
            if strength:
                found.append(Chosen(name, float(strength)))
        return found

    def chosen_by(self, params: Any, kind: str | None = None) -> list[Chosen]:
        """What a request with these ``SamplingParams`` asks for: all of it, or the controls of one kind."""
        chosen = self.chosen(params.extra_args[KEY]) if asks(params) else []
        return [each for each in chosen if kind in (None, self.controls[each.name]["kind"])]

    def salt(self, params: Any, prompt_length: int, own: str | None) -> str | None:
        """A cache salt that is equal only for requests whose equal tokens have equal keys and values.

        Heads change none of those, so their requests share the plain model's cache.
        """
        vectors = [(self.controls[name], strength) for name, strength in self.chosen_by(params, "vector")]
        if not vectors and not (own or "").startswith(_SALT):  # no client's salt may pass for one of these
            return own
        facts = [
            [entry["digest"], strength, prompt_length if entry["follows_prompt"] else None]
            for entry, strength in vectors
        ]
        return _SALT + hashlib.sha256(json.dumps([self.version, own, facts]).encode()).hexdigest()
