"""Checks of plain arguments, shared by the layers above the ops. Each names the argument."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from numbers import Integral, Real
from typing import Any, get_args

import torch
from torch import Tensor

from steerx._support.limits import check_limit
from steerx.ops import checks


def check_choice(name: str, value: object, choices: Any) -> None:
    """Raise unless ``value`` is in the Literal type ``choices``."""
    if value not in get_args(choices):
        raise ValueError(f"{name} must be one of {', '.join(get_args(choices))}; got {value!r}")


def check_count(name: str, value: object, least: int, most: int | None = None) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} must be an int, got {value!r}")
    if int(value) < least:
        raise ValueError(f"{name} must be at least {least}, got {value}")
    if most is not None:
        check_limit(name, int(value), most)


def check_tokenizer(tokenizer: object, name: str = "tokenizer") -> None:
    from transformers import PreTrainedTokenizerBase

    if not isinstance(tokenizer, PreTrainedTokenizerBase):
        raise TypeError(f"{name} must be a transformers tokenizer, got {type(tokenizer).__name__}")


def check_known_ids(ids: Iterable[int], vocabulary: int) -> None:
    highest = max(ids, default=0)
    if highest >= vocabulary:
        raise ValueError(f"tokenizer is another model's: it gave the unknown token id {highest}")


def is_text_list(texts: object) -> bool:
    """Whether iterating would give texts. A table or a dict would give its column names."""
    is_table = isinstance(texts, Mapping) or hasattr(texts, "columns")
    return isinstance(texts, Iterable) and not isinstance(texts, str | bytes) and not is_table


def checked_number(name: str, value: object) -> float:
    if isinstance(value, Tensor) and value.ndim == 0:
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be a number, got {value!r}")
    if not math.fabs(value) <= checks.MAX_FLOAT32:
        raise ValueError(f"{name} must be finite, got {value}")
    return float(value)


def checked_vector(name: str, vector: Tensor) -> Tensor:
    """A finite float32 copy of ``vector [H]``."""
    checks.dense(name, vector)
    checks.dtype(name, vector, checks.FLOAT_DTYPES)
    if vector.ndim != 1 or len(vector) == 0:
        raise ValueError(f"{name} must have shape [hidden], got {list(vector.shape)}")
    with torch.inference_mode(False):  # autograd could never use a copy made in that mode
        vector = vector.detach().to(torch.float32, copy=True)  # a loaded tensor may be a view of its file
    if not vector.isfinite().all():
        raise ValueError(f"{name} must be finite, but holds NaN or infinity")
    return vector
