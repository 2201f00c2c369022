"""How a model's candidates are computed, decided by trying the model and not by its name."""

from __future__ import annotations

import warnings
import weakref
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from steerx._support.cleanup import contained
from steerx.candidates.cache import was_copied, was_unpacked
from steerx.candidates.prefix import Prefix, expect_text, prefill
from steerx.hf.caches import cache_argument
from steerx.hf.linears import fast_linears
from steerx.hf.staleness import stamp
from steerx.hf.states import FINAL_NORM, read_states
from steerx.hf.structure import Site, TextStack, evaluating, preserving, text_stack
from steerx.hooks.edits import unedited

Route = Literal["shared", "copied", "recomputed"]

# Median relative error allowed in the trial. Lost state or positions give errors near 1.
_TOLERANCE = {torch.float16: 0.05, torch.bfloat16: 0.15}
_FULL_PRECISION_TOLERANCE = 5e-3  # leaves room for TF32


@dataclass(frozen=True)
class Trial:
    route: Route
    pads_exactly: bool = False  # left padding changes no state
    unpacks: bool = False  # its attention takes a copy of the keys and values for each candidate


# Only passes are remembered: a failure may be the doing of a hook that will be removed.
_passed: weakref.WeakKeyDictionary[Any, tuple[Any, Trial]] = weakref.WeakKeyDictionary()


def route(model: Any) -> Route:
    """How steerx computes this model's states for candidate tokens. All three ways are exact.

    ``"shared"``: one forward, in which the candidates read one stored prefix.
    ``"copied"``: one forward, in which some layers' state is copied for each candidate.
    ``"recomputed"``: each prefix + candidate from scratch.
    """
    return trial(text_stack(model)).route


@contained
def trial(stack: TextStack) -> Trial:
    """Check cached candidates against whole sequences on a few tokens, once for each model."""
    setting = stamp(stack.model, "layout")
    known = _passed.get(stack.model)
    if known is not None and known[0] == setting:
        return known[1]
    try:
        with evaluating(stack.model), preserving(stack.model), unedited():
            result = _try(stack)
    except (torch.OutOfMemoryError, MemoryError):
        raise
    except Exception as error:  # an unknown model can fail in any way; recomputing does not depend on it
        warnings.warn(
            f"{type(stack.model).__name__} cannot use a cache for its candidates ({error}), "
            "so each is computed from scratch, which is exact and slow",
            stacklevel=2,
        )
        return Trial("recomputed")
    _passed[stack.model] = (setting, result)
    return result


def _try(stack: TextStack) -> Trial:
    if cache_argument(stack) is None:
        raise ValueError("its forward takes no cache")
    # Ordinary tokens: the lowest and highest ids tend to be special.
    tokens = (torch.arange(18, device=stack.device) * 7 + stack.vocabulary // 8) % stack.vocabulary
    text, ids, later = tokens.view(2, 9).split([4, 3, 2], dim=1)
    longer = torch.cat([text, ids[:, 1:2]], dim=1)
    ones = torch.ones_like(longer)

    prefix = prefill(stack, text, ones[:, 1:])
    _expect(prefix, text, ones[:, 1:])
    prefix.tried = first = prefix.branch(ids)
    expected = recompute(stack, text, ones[:, 1:], ids, FINAL_NORM)
    _compare(stack, first.states(FINAL_NORM), expected, "states")
    kept = prefix.advance(longer[:, -1])
    if stack.head is not None:
        with stack.running(prefix.linears):
            logits = stack.model(input_ids=longer, use_cache=False, return_dict=True).logits[:, -1]
        _compare(stack, prefix.head(*kept).logits[:, -1], logits, "logits")
    _expect(prefix, longer, ones)
    expected = recompute(stack, longer, ones, later, FINAL_NORM)
    _compare(stack, prefix.branch(later).states(FINAL_NORM), expected, "states after a step")

    padded, mask = (torch.nn.functional.pad(rows, (3, 0)) for rows in (longer, ones))
    prefix = prefill(stack, padded, mask)
    _expect(prefix, padded, mask)
    pads_exactly = _close(stack, prefix.branch(later).states(FINAL_NORM), expected)
    return Trial("copied" if was_copied(first.fork) else "shared", pads_exactly, was_unpacked(first.fork))


def _expect(prefix: Prefix, input_ids: Tensor, attention_mask: Tensor) -> None:
    if not expect_text(prefix, input_ids, attention_mask):
        raise ValueError("it does not use the cache it is given")


def _close(stack: TextStack, actual: Tensor, expected: Tensor) -> bool:
    # The median, because rounding can send a token to another expert.
    errors = (actual.float() - expected.float()).norm(dim=-1) / expected.float().norm(dim=-1)
    autocast = torch.is_autocast_enabled(stack.device.type)
    dtype = torch.get_autocast_dtype(stack.device.type) if autocast else stack.model.dtype
    return bool(errors.median() <= _TOLERANCE.get(dtype, _FULL_PRECISION_TOLERANCE))


def _compare(stack: TextStack, actual: Tensor, expected: Tensor, what: str) -> None:
    if not _close(stack, actual, expected):
        raise ValueError(f"its cached {what} differ from the uncached ones")


@contained
def recompute(stack: TextStack, input_ids: Tensor, attention_mask: Tensor, ids: Tensor, site: Site) -> Tensor:
    """States ``[B, K, H]`` of each text followed by each of ``ids [B, K]``, without a cache."""
    texts = torch.cat([input_ids.repeat_interleave(ids.shape[1], dim=0), ids.reshape(-1, 1)], dim=1)
    mask = torch.nn.functional.pad(attention_mask, (0, 1), value=1).repeat_interleave(ids.shape[1], dim=0)
    with preserving(stack.model), stack.running(fast_linears(stack.model)):
        return read_states(stack.model, texts, mask, site)[:, -1].unflatten(0, ids.shape)
