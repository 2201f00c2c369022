"""Choosing a token with generate's distribution, without sorting or sampling a whole vocabulary."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import transformers
from torch import Tensor

from steerx.candidates.faults import Faults
from steerx.ops import Candidates, select_candidates
from steerx.processors.guidance import check_scores

# These read only the multiset of a row's finite scores, so they may run on the survivors alone.
WARPERS = (
    transformers.TemperatureLogitsWarper,
    transformers.TopKLogitsWarper,
    transformers.TopPLogitsWarper,
    transformers.MinPLogitsWarper,
    transformers.TypicalLogitsWarper,
    transformers.EpsilonLogitsWarper,
    transformers.EtaLogitsWarper,
    transformers.LogitNormalization,
)
TIES = 64  # transformers' top-k keeps all ties with the k-th score, and bfloat16 logits have many
_SURVIVORS = 256


def is_warper(processor: Any) -> bool:
    return type(processor) in WARPERS and getattr(processor, "filter_value", -torch.inf) == -torch.inf


def split_warpers(processors: Sequence[Any]) -> tuple[list[Any], list[Any]]:
    """The processors before the warpers that end the list, and those warpers."""
    cut = len(processors)
    while cut and is_warper(processors[cut - 1]):
        cut -= 1
    return list(processors[:cut]), list(processors[cut:])


def apply(processors: Sequence[Any], input_ids: Tensor, scores: Tensor) -> Tensor:
    for processor in processors:
        scores = processor(input_ids, scores)
    return scores


def sample(
    warpers: Sequence[Any],
    input_ids: Tensor,
    scores: Tensor,
    faults: Faults,
    generator: torch.Generator | None = None,
) -> Tensor:
    """One token ``[B]`` a row, from the softmax of the warped ``scores``."""
    warpers = list(warpers)
    while warpers and type(warpers[0]) is transformers.TemperatureLogitsWarper:
        scores = warpers.pop(0)(input_ids, scores)
    top = scores.amax(dim=-1)
    check_scores(top, faults)
    faults.refuse(~top.isfinite(), "cannot sample: a row's scores are all -inf, or contain +inf")
    if not scores.is_cpu:  # learning whether a few survivors will do would make the host wait
        return draw(_warp_all(warpers, input_ids, scores), generator)
    survivors, warpers = _survivors(warpers, scores)
    if survivors is None:
        return draw(apply(warpers, input_ids, scores), generator)
    slots = draw(apply(warpers, input_ids, survivors.scores), generator)
    return survivors.ids.gather(1, slots[:, None])[:, 0]


def _warp_all(warpers: list[Any], input_ids: Tensor, scores: Tensor) -> Tensor:
    """`apply`, with steerx's kernel for a leading top-k."""
    if warpers and type(warpers[0]) is transformers.TopKLogitsWarper:
        least = select_candidates(scores, top_k=warpers[0].top_k).scores[:, -1:]
        scores, warpers = scores.masked_fill(scores < least, -torch.inf), warpers[1:]
    return apply(warpers, input_ids, scores)


def _survivors(warpers: list[Any], scores: Tensor) -> tuple[Candidates | None, list[Any]]:
    """A few tokens that include all that can be sampled, if there are such, and the warpers left to run."""
    first = warpers[0] if warpers else None
    if type(first) is transformers.TopKLogitsWarper and first.top_k + TIES < scores.shape[1]:
        best = select_candidates(scores, top_k=first.top_k + TIES)
        last = best.scores[:, -1]
        complete, rest = (last < best.scores[:, first.top_k - 1]) | (last == -torch.inf), warpers
    elif type(first) is transformers.TopPLogitsWarper and first.min_tokens_to_keep == 1 and first.top_p > 0:
        best = select_candidates(scores, top_p=first.top_p, max_candidates=4 * _SURVIVORS)
        complete, rest = best.counts < 4 * _SURVIVORS, warpers[1:]
    else:
        best = select_candidates(scores, top_k=_SURVIVORS)
        complete, rest = best.counts < _SURVIVORS, warpers
    return (best, rest) if complete.all() else (None, warpers)


def draw(scores: Tensor, generator: torch.Generator | None = None) -> Tensor:
    """An index ``[B]`` from the softmax of each row, with no host sync."""
    probabilities = scores.softmax(dim=-1)
    if not scores.is_cpu:
        return race(probabilities, torch.empty_like(probabilities).exponential_(generator=generator))
    # One random number a row instead of one a token, which on a CPU takes milliseconds.
    cumulative = probabilities.cumsum(dim=-1, dtype=torch.float64)
    total = cumulative[:, -1:]
    uniform = torch.empty_like(total).uniform_(generator=generator)
    return torch.searchsorted(cumulative, (1 - uniform) * total)[:, 0]


def race(probabilities: Tensor, noise: Tensor) -> Tensor:
    """A sample ``[B]`` from each row, given standard exponential ``noise`` of the same shape."""
    return (probabilities / noise.clamp(min=torch.finfo(noise.dtype).tiny)).argmax(dim=-1)


def greedy(scores: Tensor, faults: Faults) -> Tensor:
    """Each row's best token ``[B]``."""
    top, tokens = scores.max(dim=-1)
    check_scores(top, faults)
    return tokens
