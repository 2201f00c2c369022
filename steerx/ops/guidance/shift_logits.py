"""Moving the candidates' scores by their normalised values."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from steerx.ops import checks, fields
from steerx.ops.guidance.select_candidates import to_mass_
from steerx.ops.library import define
from steerx.ops.rule import Candidates, used_slots
from steerx.ops.trials import Launch, numbers

VALUE_LIMIT = 1e30  # leaves float32 room for differences and sums over a vocabulary
FLAT_SPAN = 1e-8  # minmax treats a narrower span as no span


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

    A value beyond ±1e30 counts as ±1e30, and a shift that would overflow gives the dtype's largest finite
    number. NaN in a `beta` tensor leaves the scores as they are. An id that appears twice gets one of its
    shifts.
    """
    betas, beta = checks.tensor_or_number("beta", beta)
    ids, top_scores, counts = _three(candidates)
    return _op(scores, ids, top_scores, counts, values, betas, beta, normalize, invert, mask_non_candidates)


def normalize_values(
    candidates: Candidates, values: Tensor, normalize: str = "none", invert: bool = False
) -> Tensor:
    """The float32 [B, K] that `shift_logits` multiplies by beta: 0 in unused slots, NaN for a NaN value.

    `normalize` is "none", "minmax" (0.5 when the values are equal), "softmax", "clamp" (to [0, 1]) or
    "center" (minus the mean under the softmax of the candidates' scores). `invert` gives 1 - n.
    """
    ids, top_scores, counts = _three(candidates)
    batch, _ = checks.shape("candidates.ids", ids, "batch", "candidates")
    _check_values(ids, top_scores, counts, values, normalize, invert, batch, ids.device)
    return _normalized(values, top_scores, used_slots(ids, counts), normalize, invert)


def _three(candidates: Candidates) -> Candidates:
    if not isinstance(candidates, tuple) or len(candidates) != 3:
        raise TypeError(
            f"candidates must be Candidates(ids, scores, counts), got {type(candidates).__name__}"
        )
    return candidates


def _check(
    scores: Tensor,
    ids: Tensor,
    top_scores: Tensor,
    counts: Tensor,
    values: Tensor,
    betas: Tensor | None,
    beta: float,
    normalize: str,
    invert: bool,
    mask: bool,
) -> None:
    batch, _ = checks.matrix("scores", scores, "batch", "vocabulary")
    _check_values(ids, top_scores, counts, values, normalize, invert, batch, scores.device)
    checks.per_item("beta", betas, beta, batch, scores.device)
    checks.flag("mask_non_candidates", mask)


def _check_values(
    ids: Tensor,
    top_scores: Tensor,
    counts: Tensor,
    values: Tensor,
    normalize: str,
    invert: bool,
    batch: int,
    device: torch.device,
) -> None:
    _, k = checks.shape("candidates.ids", ids, "batch", "candidates")
    checks.operand("candidates.ids", ids, (batch, k), checks.INDEX_DTYPES, device)
    checks.operand("candidates.scores", top_scores, (batch, k), checks.FLOAT_DTYPES, device)
    checks.operand("candidates.counts", counts, (batch,), checks.INDEX_DTYPES, device)
    checks.operand("values", values, (batch, k), checks.FLOAT_DTYPES, device)
    checks.normalization(normalize)
    checks.flag("invert", invert)


def definition(
    scores: Tensor,
    ids: Tensor,
    top_scores: Tensor,
    counts: Tensor,
    values: Tensor,
    betas: Tensor | None,
    beta: float,
    normalize: str,
    invert: bool,
    mask: bool,
) -> Tensor:
    if not scores.numel() or not ids.numel():
        return scores.clone(memory_format=torch.contiguous_format)
    used = used_slots(ids, counts) & (ids < scores.shape[1])
    normalized = _normalized(values, top_scores, used, normalize, invert)
    shift = normalized * (beta if betas is None else betas.float().reshape(-1, 1))

    columns = torch.where(used, ids, 0).long()
    before = scores.gather(1, columns).float()
    limit = torch.finfo(scores.dtype).max
    moves = used & before.isfinite() & ~shift.isnan()
    after = torch.where(moves, (before + shift).clamp(-limit, limit), before)
    after = torch.where(normalized.isnan(), -math.inf, after).to(scores.dtype)
    out = _ban_rows(scores, used.any(1, keepdim=True) & mask)
    # An unused slot repeats the write of a used one, or in a row without any, rewrites a score as it is.
    slots = torch.where(
        used, torch.arange(ids.shape[1], device=ids.device), used.int().argmax(1, keepdim=True)
    )
    return out.scatter_(1, columns.gather(1, slots), after.gather(1, slots))


def _ban_rows(scores: Tensor, banned: Tensor) -> Tensor:
    """where(banned, -inf, scores) as arithmetic on the bits, which PyTorch vectorises on a CPU."""
    bits = torch.int32 if scores.dtype is torch.float32 else torch.int16
    fill = torch.where(banned, -math.inf, 0.0).to(scores.dtype).view(bits)
    return (scores.view(bits) * (~banned).to(bits)).add_(fill).view(scores.dtype).contiguous()


def _normalized(values: Tensor, top_scores: Tensor, used: Tensor, normalize: str, invert: bool) -> Tensor:
    """[B, K] in float32: 0 in unused slots, and NaN where a used slot's value is NaN."""
    values = values.float().clamp(-VALUE_LIMIT, VALUE_LIMIT)
    if values.shape[1] == 0:
        return values
    live = used & ~values.isnan()
    normalized = _normalize(values, top_scores.float(), live, normalize)
    if invert:
        normalized = 1.0 - normalized
    return torch.where(live, normalized, torch.where(used, math.nan, 0.0).float())


def _normalize(values: Tensor, top_scores: Tensor, live: Tensor, normalize: str) -> Tensor:
    if normalize == "minmax":
        low = values.masked_fill(~live, math.inf).amin(1, keepdim=True)
        span = values.masked_fill(~live, -math.inf).amax(1, keepdim=True) - low
        return torch.where(span > FLAT_SPAN, (values - low) / span, 0.5)
    if normalize == "softmax":
        return values.masked_fill(~live, -math.inf).softmax(1)
    if normalize == "clamp":
        return values.clamp(0.0, 1.0)
    if normalize == "center":
        top_scores = top_scores.masked_fill(~live | top_scores.isnan(), -math.inf)
        weights = to_mass_(top_scores, top_scores.amax(1, keepdim=True))
        weighted = (weights * values.masked_fill(~live, 0.0)).sum(1, keepdim=True)
        # The best slot weighs 1, so the clamp only touches a row without mass.
        return values - weighted / weights.sum(1, keepdim=True).clamp(min=1.0)
    return values


def _kernel(
    launch: Launch | None,
    scores: Tensor,
    ids: Tensor,
    top_scores: Tensor,
    counts: Tensor,
    values: Tensor,
    betas: Tensor | None,
    beta: float,
    normalize: str,
    invert: bool,
    mask: bool,
) -> Tensor:
    out = scores.new_empty(scores.shape)
    if launch and out.numel():
        slots = fields.ids(ids), fields.floats(top_scores), fields.counts(counts), fields.floats(values)
        settings = (
            fields.per_item(betas, len(out)),
            beta,
            checks.NORMALIZATIONS.index(normalize),
            invert,
            mask,
        )
        launch("shift_logits", (*fields.score_rows(scores), ids.shape[1], *slots, *settings, out))
    return out


def _samples(dtype: torch.dtype) -> Iterator[tuple[Any, ...]]:
    candidates = 20 * torch.arange(40).view(2, 20), numbers(2, 20), torch.tensor([20, 7])
    normalize = {torch.float32: "softmax", torch.bfloat16: "minmax"}.get(dtype, "center")
    yield numbers(2, 801, dtype=dtype), *candidates, numbers(20, 2).T, None, 5.0, normalize, True, False


_op = define(
    "shift_logits(Tensor scores, Tensor ids, Tensor top_scores, Tensor counts, Tensor values, "
    "Tensor? betas, float beta, str normalize, bool invert, bool mask) -> Tensor",
    _check,
    definition,
    _kernel,
    _samples,
)
