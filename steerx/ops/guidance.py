"""The three fused ops of a guided decoding step. None of them is differentiable."""

import torch
from torch import Tensor

from steerx.ops import checks, library, reference
from steerx.ops.backends import _C, direct_launch
from steerx.ops.rule import DEFAULT, Candidates, Default, real_number, resolve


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

    Args:
        top_k: 20 unless `top_p` is given. None alone keeps every surviving token.
        top_p: in (0, 1], where 1 makes no cut. Tokens at +inf share all the mass.
        max_candidates: 64 when there is no `top_k`, and otherwise no cap. None means no cap.

    The result is min(top_k, max_candidates, V) slots wide, whatever the scores are.
    """
    top_k, top_p, max_candidates = resolve(top_k, top_p, max_candidates)
    pool = checks.MAX_VOCAB if top_k is None or top_k > checks.MAX_VOCAB else top_k
    limit = pool if max_candidates is None or max_candidates > pool else max_candidates
    if top_p is None or top_k is None:
        return _select(scores, limit, top_p or 1.0, False)

    # The nucleus is a share of all top_k tokens, also of those that the cap drops.
    candidates = _select(scores, pool, top_p, True)
    if limit == pool:
        return candidates
    ids, top_scores, counts = candidates
    return Candidates(
        ids[:, :limit].contiguous(), top_scores[:, :limit].contiguous(), counts.clamp(max=limit)
    )


def _select(scores: Tensor, limit: int, top_p: float, renormalize: bool) -> Candidates:
    launch = direct_launch(scores)
    if launch and (outputs := _C.try_select_candidates(launch, scores, limit, top_p, renormalize)):
        return Candidates(*outputs)
    checks.dense("scores", scores)
    checks.score_matrix(scores)
    return Candidates(*library.select_candidates(scores, min(limit, scores.shape[1]), top_p, renormalize))


def candidate_margins(
    states: Tensor, weight: Tensor, bias: Tensor | float | None = None, counts: Tensor | None = None
) -> Tensor:
    """Score `states` [B, K, H] against one probe [H] or several [P, H], accumulating in float32.

        margins[b, k, p] = dot(states[b, k], weight[p]) + bias[p] if k < counts[b] else 0

    Returns float32 [B, K] or [B, K, P].
    """
    bias = 0.0 if bias is None else bias
    launch = direct_launch(states)
    if launch and (margins := _C.try_candidate_margins(launch, states, weight, bias, counts)) is not None:
        return margins
    checks.dense("states", states)
    checks.dense("weight", weight)
    if counts is not None:
        checks.dense("counts", counts)
    biases, bias = _tensor_or_number("bias", bias)
    return library.candidate_margins(states, weight, biases, bias, counts)


def shift_logits(
    scores: Tensor,
    candidates: Candidates,
    values: Tensor,
    beta: Tensor | float = 1.0,
    normalize: str = "none",
    invert: bool = False,
    mask_non_candidates: bool = True,
) -> Tensor:
    """Return a copy of `scores` [B, V] with the candidates moved by their `values` [B, K].

        n = normalize_values(candidates, values, normalize, invert)
        out[b] = -inf if mask_non_candidates else scores[b]
        out[b, ids[b, k]] = scores[b, ids[b, k]] + beta[b] * n[b, k]

    A NaN value bans its candidate. Otherwise finite scores stay finite and infinite ones stay as they are.
    Ids outside the vocabulary are ignored, and a row without candidates is copied unchanged.
    """
    _check_settings(candidates, normalize, invert)
    checks.flag("mask_non_candidates", mask_non_candidates)
    ids, top_scores, counts = candidates
    if launch := direct_launch(scores):
        mode = checks.NORMALIZATIONS.index(normalize)
        out = _C.try_shift_logits(
            launch, scores, ids, top_scores, counts, values, beta, mode, invert, mask_non_candidates
        )
        if out is not None:
            return out
    checks.dense("scores", scores)
    _check_dense(candidates, values)
    betas, beta = _tensor_or_number("beta", beta)
    return library.shift_logits(
        scores, ids, top_scores, counts, values, betas, beta, normalize, invert, mask_non_candidates
    )


def head_shift(
    scores: Tensor,
    queries: Tensor,
    embeddings: Tensor,
    tables: Tensor,
    heads: Tensor | None = None,
    strengths: Tensor | float = 1.0,
    top_k: int | Default | None = DEFAULT,
    top_p: float | None = None,
    max_candidates: int | Default | None = DEFAULT,
    normalize: str = "none",
    mask_non_candidates: bool = True,
) -> Tensor:
    """A value head's whole step: return a copy of `scores` [B, V] with each row's candidates shifted.

        candidates = select_candidates(scores, top_k, top_p, max_candidates)
        values[b, k] = tables[heads[b], c] + dot(embeddings[c], queries[b]), where c = candidates.ids[b, k]
        out = shift_logits(scores, candidates, values, strengths, normalize, False, mask_non_candidates)

    Args:
        queries: [B, H], each row's direction in the space of the embeddings.
        embeddings: [V, H], usually the model's output embeddings. They are read in place, in their dtype.
        tables: [N, V], a value for each token under each of N heads.
        heads: [B] integers that choose each row's table. None chooses the first.
        strengths: [B], or one number for all rows.

    A row whose strength is 0, or whose head is outside the tables, is copied unchanged, also under the mask.
    """
    candidates = select_candidates(scores, top_k, top_p, max_candidates)
    heads = scores.new_zeros(len(scores), dtype=torch.int64) if heads is None else heads.long()
    steered = (heads >= 0) & (heads < len(tables)) & (strengths != 0)
    ids = candidates.ids.clamp(min=0)
    products = (embeddings[ids].float() * queries.float()[:, None]).sum(2)
    values = tables[torch.where(steered, heads, 0)[:, None], ids].float() + products
    candidates = candidates._replace(counts=candidates.counts * steered)
    return shift_logits(scores, candidates, values, strengths, normalize, False, mask_non_candidates)


def normalize_values(
    candidates: Candidates, values: Tensor, normalize: str = "none", invert: bool = False
) -> Tensor:
    """The float32 [B, K] that `shift_logits` multiplies by beta: 0 in unused slots, NaN for a NaN value.

    `normalize` is "none", "minmax" (0.5 when the values are equal), "softmax", "clamp" (to [0, 1]) or
    "center" (minus the mean under the softmax of the candidates' scores). `invert` gives 1 - n.
    """
    _check_settings(candidates, normalize, invert)
    _check_dense(candidates, values)
    ids, top_scores, counts = candidates
    checks.candidate_values(ids, top_scores, counts, values, len(torch.atleast_1d(ids)), ids.device)
    return reference.normalize_values(
        values, top_scores, reference.used_slots(ids, counts), normalize, invert
    )


def _check_settings(candidates: Candidates, normalize: str, invert: bool) -> None:
    if not isinstance(candidates, tuple) or len(candidates) != 3:
        raise TypeError(
            f"candidates must be Candidates(ids, scores, counts), got {type(candidates).__name__}"
        )
    checks.normalization(normalize)
    checks.flag("invert", invert)


def _check_dense(candidates: Candidates, values: Tensor) -> None:
    for field, tensor in zip(Candidates._fields, candidates, strict=True):
        checks.dense(f"candidates.{field}", tensor)
    checks.dense("values", values)


def _tensor_or_number(name: str, value: Tensor | float) -> tuple[Tensor | None, float]:
    """Split an argument in two, as an op's schema has no union type."""
    if isinstance(value, Tensor):
        checks.dense(name, value)
        return value, 0.0
    return None, real_number(name, value)
