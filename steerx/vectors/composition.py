"""Which SAE latents a vector is made of, and which were left out."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from steerx._support.arguments import check_count, checked_number


@dataclass(frozen=True)
class Component:
    """A latent whose decoder row is in the vector."""

    latent: int
    weight: float
    score: float  # from the ranking
    purity: float  # the mean logit of its tokens
    tokens: tuple[str, ...]  # what the logit lens shows

    def __post_init__(self) -> None:
        _settle(self, "weight", "score", "purity")


@dataclass(frozen=True)
class Dropped:
    """A latent that was a candidate, and why it is not in the vector."""

    latent: int
    reason: str
    score: float = 0.0
    purity: float = 0.0
    tokens: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if not isinstance(self.reason, str):
            raise TypeError(f"reason must be a str, got {self.reason!r}")
        _settle(self, "score", "purity")


def _settle(row: Component | Dropped, *numbers: str) -> None:
    """Check the fields, and leave plain Python values that a file can hold."""
    check_count("latent", row.latent, 0)
    tokens = tuple(row.tokens) if isinstance(row.tokens, Iterable) else None
    if tokens is None or isinstance(row.tokens, str) or not all(isinstance(token, str) for token in tokens):
        raise TypeError(f"tokens must be a list of str, got {row.tokens!r}")
    plain = {name: checked_number(name, getattr(row, name)) for name in numbers}
    vars(row).update(plain, latent=int(row.latent), tokens=tokens)
