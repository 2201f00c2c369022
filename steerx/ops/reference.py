"""The ops in plain PyTorch: the definition that the kernels must match, and what other devices run.

Arguments are those of the registered ops, already checked.
"""

import math

import torch
from torch import Tensor

VALUE_LIMIT = 1e30  # leaves float32 room for differences and sums over a vocabulary
FLAT_SPAN = 1e-8  # minmax treats a narrower span as no span


def select_candidates(
    scores: Tensor, k: int, top_p: float, renormalize: bool
) -> tuple[Tensor, Tensor, Tensor]:
    # Adding 0.0 turns -0.0 into 0.0, which a radix sort would otherwise tell apart.
    clean = torch.where(scores.isnan(), -math.inf, scores.float() + 0.0)
    ranked, ids = clean.contiguous().sort(dim=1, descending=True, stable=True)
    keep = ranked[:, :k] > -math.inf
    if top_p < 1.0 and k > 0:
        mass = _mass(ranked[:, :k] if renormalize else ranked)
        reached = mass[:, : k - 1].cumsum(1) >= top_p * mass.sum(1, keepdim=True)
        keep[:, 1:] &= ~reached
    return (
        torch.where(keep, ids[:, :k], -1),
        torch.where(keep, ranked[:, :k], -math.inf),
        keep.sum(1, dtype=torch.int32),
    )


def candidate_margins(
    states: Tensor, weight: Tensor, biases: Tensor | None, bias: float, counts: Tensor | None
) -> Tensor:
    with torch.autocast(states.device.type, enabled=False):
        margins = states.float() @ torch.atleast_2d(weight).float().T
    margins = margins + (bias if biases is None else biases.float())
    if counts is not None:
        margins = torch.where(_within_count(counts, states.shape[1])[..., None], margins, 0.0)
    return (margins[..., 0] if weight.dim() == 1 else margins).contiguous()


def shift_logits(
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
    vocab = scores.shape[1]
    used = used_slots(ids, counts) & (ids < vocab)
    normalized = normalize_values(values, top_scores, used, normalize, invert)
    shift = normalized * (beta if betas is None else betas.float().reshape(-1, 1))

    # Unused slots read and write a spare last column.
    padded = torch.nn.functional.pad(scores, (0, 1))
    columns = torch.where(used, ids, vocab)
    before = padded.gather(1, columns).float()
    limit = torch.finfo(scores.dtype).max
    after = torch.where(before.isfinite() & ~shift.isnan(), (before + shift).clamp(-limit, limit), before)
    after = torch.where(normalized.isnan(), -math.inf, after)
    if mask:
        padded = padded.masked_fill(used.any(1, keepdim=True), -math.inf)
    shifted = padded.scatter(1, columns, after.to(scores.dtype))
    return shifted[:, :vocab].clone(memory_format=torch.contiguous_format)


def used_slots(ids: Tensor, counts: Tensor) -> Tensor:
    return _within_count(counts, ids.shape[1]) & (ids >= 0)


def normalize_values(
    values: Tensor, top_scores: Tensor, used: Tensor, normalize: str, invert: bool
) -> Tensor:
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
        mass = _mass(top_scores.masked_fill(~live | top_scores.isnan(), -math.inf))
        weighted = (mass * values.masked_fill(~live, 0.0)).sum(1, keepdim=True)
        # The best slot weighs 1, so the clamp only touches a row without mass.
        return values - weighted / mass.sum(1, keepdim=True).clamp(min=1.0)
    return values


def _mass(scores: Tensor) -> Tensor:
    """Softmax weights relative to each row's highest score. +inf scores share all the mass."""
    top = scores.amax(1, keepdim=True)
    return torch.where(scores == top, 1.0, (scores - top).exp()).masked_fill(scores == -math.inf, 0.0)


def _within_count(counts: Tensor, k: int) -> Tensor:
    return torch.arange(k, device=counts.device) < counts[:, None]
