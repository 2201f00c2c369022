"""Which tokens are candidates: the settings, and the result of applying them."""

import enum
import numbers
from dataclasses import dataclass
from typing import Final, NamedTuple

import torch
from torch import Tensor

DEFAULT_TOP_K = 20
DEFAULT_MAX_CANDIDATES = 64


class Default(enum.Enum):
    """The type of `DEFAULT`, which tells an argument that was left out from an explicit None."""

    DEFAULT = enum.auto()

    def __repr__(self) -> str:
        return "DEFAULT"


DEFAULT: Final = Default.DEFAULT


class Candidates(NamedTuple):
    """Each row's candidates, best first. Slots past a row's count hold id -1 and score -inf."""

    ids: Tensor  # int64 [B, K]
    scores: Tensor  # float32 [B, K]
    counts: Tensor  # int32 [B]


def used_slots(ids: Tensor, counts: Tensor) -> Tensor:
    return within_count(counts, ids.shape[-1]) & (ids >= 0)


def within_count(counts: Tensor, k: int) -> Tensor:
    return torch.arange(k, device=counts.device) < counts[..., None]


@dataclass(frozen=True)
class CandidateRule:
    """Checked settings with their defaults resolved. None turns a setting off."""

    top_k: int | None
    top_p: float | None
    max_candidates: int | None


def candidate_rule(
    top_k: int | Default | None = DEFAULT,
    top_p: float | None = None,
    max_candidates: int | Default | None = DEFAULT,
) -> CandidateRule:
    """Check the settings of `select_candidates` and resolve their defaults."""
    return CandidateRule(*resolve(top_k, top_p, max_candidates))


def resolve(
    top_k: int | Default | None, top_p: float | None, max_candidates: int | Default | None
) -> tuple[int | None, float | None, int | None]:
    """The fields of `candidate_rule`, without the microsecond that a frozen dataclass costs."""
    if top_k is DEFAULT:
        top_k = DEFAULT_TOP_K if top_p is None else None
    if max_candidates is DEFAULT:
        max_candidates = DEFAULT_MAX_CANDIDATES if top_k is None else None
    return (
        None if top_k is None else positive_int("top_k", top_k),
        None if top_p is None else _probability("top_p", top_p),
        None if max_candidates is None else positive_int("max_candidates", max_candidates),
    )


def real_number(name: str, value: float) -> float:
    if type(value) is float:
        return value
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, got {type(value).__name__}")
    try:
        return float(value)
    except OverflowError:
        raise ValueError(f"{name} is too large for a float") from None


def positive_int(name: str, value: int) -> int:
    if type(value) is not int:
        if isinstance(value, bool) or not isinstance(value, numbers.Integral):
            raise TypeError(f"{name} must be an int or None, got {type(value).__name__}")
        value = int(value)
    if value < 1:
        raise ValueError(f"{name} must be at least 1, got {value}")
    return value


def _probability(name: str, value: float) -> float:
    value = real_number(name, value)
    if not 0.0 < value <= 1.0:
        raise ValueError(f"{name} must be above 0 and at most 1, got {value}")
    return value
