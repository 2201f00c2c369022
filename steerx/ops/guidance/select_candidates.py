"""The best tokens of each row of scores."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from steerx.ops import checks, fields
from steerx.ops.library import define
from steerx.ops.rule import DEFAULT, Candidates, Default, resolve
from steerx.ops.trials import Launch, numbers


def select_candidates(
    scores: Tensor,
    top_k: int | Default | None = DEFAULT,
    top_p: float | None = None,
    max_candidates: int | Default | None = DEFAULT,
) -> Candidates:
    """Pick the best tokens of each row of `scores` [B, V], highest first and ties to the lowest id.

        ranked = [token for token in best_first(row) if row[token] > -inf][:top_k]
        ranked = the shortest prefix with at least top_p of the mass of ranked
        ranked = ranked[:max_candidates]

    The result holds int64 `ids` [B, K], float32 `scores` [B, K] and int32 `counts` [B]. Slots past a row's
    count hold id -1 and score -inf. NaN and -inf are never candidates, and -0.0 ties with 0.0. Every back end
    returns the same ids, unless the mass at a top-p cut is within rounding of p.

    Args:
        top_k: 20 unless `top_p` is given. None alone keeps every surviving token.
        top_p: in (0, 1], where 1 makes no cut. Tokens at +inf share all the mass.
        max_candidates: 64 when there is no `top_k`, and otherwise no cap. None means no cap.

    The result is min(top_k, max_candidates, V) slots wide, whatever the scores are.
    """
    k, top_p, renormalize, limit = selection(scores, top_k, top_p, max_candidates)
    ids, top_scores, counts = _op(scores, k, top_p, renormalize)
    if limit == k:
        return Candidates(ids, top_scores, counts)
    return Candidates(
        ids[:, :limit].contiguous(), top_scores[:, :limit].contiguous(), counts.clamp(max=limit)
    )


def selection(
    scores: Tensor, top_k: int | Default | None, top_p: float | None, max_candidates: int | Default | None
) -> tuple[int, float, bool, int]:
    """The registered op's k, top_p and renormalize, and how many of its k slots are candidates."""
    top_k, top_p, max_candidates = resolve(top_k, top_p, max_candidates)
    _, vocab = checks.shape("scores", scores, "batch", "vocabulary")
    pool = vocab if top_k is None or top_k > vocab else top_k
    limit = pool if max_candidates is None or max_candidates > pool else max_candidates
    if top_p is None or top_k is None:
        return limit, top_p or 1.0, False, limit
    return pool, top_p, True, limit  # the nucleus is a share of all top_k tokens, also of those past the cap


def check(scores: Tensor, k: int, top_p: float, renormalize: bool) -> None:
    _, vocab = checks.matrix("scores", scores, "batch", "vocabulary")
    if not 0 <= k <= vocab:
        raise ValueError(f"k must be between 0 and the vocabulary size {vocab}, got {k}")
    if not 0.0 < top_p <= 1.0:
        raise ValueError(f"top_p must be above 0 and at most 1, got {top_p}")


def definition(scores: Tensor, k: int, top_p: float, renormalize: bool) -> tuple[Tensor, Tensor, Tensor]:
    clean = scores.float().nan_to_num(nan=-math.inf, posinf=math.inf, neginf=-math.inf).contiguous()
    ids = _contenders(clean, k)
    ids = ids.gather(1, _best(clean.gather(1, ids), ids, k))
    ranked = clean.gather(1, ids) + 0.0
    keep = ranked > -math.inf
    if top_p < 1.0 and k > 0:
        top = ranked[:, :1]
        total = to_mass_(ranked.clone() if renormalize else clean, top).sum(1, keepdim=True)
        keep[:, 1:] &= to_mass_(ranked[:, :-1].clone(), top).cumsum(1) < top_p * total
    return torch.where(keep, ids, -1), torch.where(keep, ranked, -math.inf), keep.sum(1, dtype=torch.int32)


def to_mass_(scores: Tensor, top: Tensor) -> Tensor:
    """In place: softmax weights relative to each row's highest score. +inf scores share all the mass."""
    return scores.sub_(top.clamp(min=-checks.MAX_FLOAT32)).exp_().nan_to_num_(nan=1.0)


def _contenders(scores: Tensor, k: int) -> Tensor:
    """Ids that include each row's k best: those of the k groups of neighbours with the highest maxima."""
    batch, vocab = scores.shape
    size = 1 << (vocab // max(k, 1)).bit_length() // 2  # near sqrt(vocab / k), so both searches are short
    groups = vocab // size
    count = torch.arange(vocab, device=scores.device)
    maxima = scores[:, : groups * size].unflatten(1, (groups, size)).amax(2)
    members = _best(maxima, count[:groups], min(k, groups))[:, :, None] * size + count[:size]
    return torch.cat([members.flatten(1), count[groups * size :].expand(batch, -1)], 1)


def _best(scores: Tensor, ids: Tensor, k: int) -> Tensor:
    """The columns of the k highest scores. topk breaks ties as it likes, so each key also holds its id."""
    bits = (scores + 0.0).view(torch.int32)  # adding 0.0 turns -0.0 into 0.0
    ranks = torch.where(bits < 0, bits ^ 0x7FFFFFFF, bits)
    return (ranks.long() * 2**32 - ids).topk(k).indices


def _kernel(
    launch: Launch | None, scores: Tensor, k: int, top_p: float, renormalize: bool
) -> tuple[Tensor, Tensor, Tensor]:
    batch = scores.shape[0]
    ids = scores.new_empty(batch, k, dtype=torch.int64)
    top_scores = scores.new_empty(batch, k, dtype=torch.float32)
    counts = scores.new_empty(batch, dtype=torch.int32)
    if launch and batch and k:
        launch(
            "select_candidates", (*fields.score_rows(scores), k, top_p, renormalize, ids, top_scores, counts)
        )
    elif launch:
        counts.zero_()
    return ids, top_scores, counts


def _samples(dtype: torch.dtype) -> Iterator[tuple[Any, ...]]:
    scores = numbers(2, 8301, dtype=dtype)  # more than one of the CUDA kernels' slices
    yield scores, 50, 0.23, False
    yield scores, 300, 0.87, True  # their route for many candidates


_op = define(
    "select_candidates(Tensor scores, SymInt k, float top_p, bool renormalize) -> (Tensor, Tensor, Tensor)",
    check,
    definition,
    _kernel,
    _samples,
)
