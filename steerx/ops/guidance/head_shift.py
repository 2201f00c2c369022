"""A value head's whole step: select the candidates, value them and shift them."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from steerx.ops import checks, fields
from steerx.ops.guidance import select_candidates, shift_logits
from steerx.ops.library import define
from steerx.ops.rule import DEFAULT, Default
from steerx.ops.trials import Launch, numbers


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

    Queries and tables that are not contiguous float32 are converted on every call.

    Args:
        queries: [B, H], each row's direction in the space of the embeddings.
        embeddings: [V, H], usually the model's output embeddings. They are read in place, in their dtype,
            unless the elements of a row lie apart.
        tables: [N, V], a value for each token under each of N heads.
        heads: [B] integers that choose each row's table. None chooses the first.
        strengths: [B], or one number for all rows.

    A row whose strength is 0, or whose head is outside the tables, is copied unchanged, also under the mask.
    """
    strengths_or_one = checks.tensor_or_number("strengths", strengths)
    rule = select_candidates.selection(scores, top_k, top_p, max_candidates)
    return _op(
        scores, queries, embeddings, tables, heads, *strengths_or_one, *rule, normalize, mask_non_candidates
    )


def _check(
    scores: Tensor,
    queries: Tensor,
    embeddings: Tensor,
    tables: Tensor,
    heads: Tensor | None,
    strengths: Tensor | None,
    strength: float,
    k: int,
    top_p: float,
    renormalize: bool,
    limit: int,
    normalize: str,
    mask: bool,
) -> None:
    select_candidates.check(scores, k, top_p, renormalize)
    if not min(k, 1) <= limit <= k:
        raise ValueError(f"limit must be between 1 and k = {k}, got {limit}")
    (batch, vocab), device = scores.shape, scores.device
    _, hidden = checks.shape("embeddings", embeddings, "vocabulary", "hidden")
    checks.operand("embeddings", embeddings, (vocab, hidden), checks.KERNEL_DTYPES, device)
    if checks.shape("queries", queries, "batch", "hidden")[1] != hidden:
        raise ValueError(f"queries must be as wide as the embeddings, {hidden}, got {list(queries.shape)}")
    checks.operand("queries", queries, (batch, hidden), checks.FLOAT_DTYPES, device)
    count, _ = checks.shape("tables", tables, "heads", "vocabulary")
    if not count:
        raise ValueError("tables must hold at least one head")
    checks.operand("tables", tables, (count, vocab), checks.FLOAT_DTYPES, device)
    if heads is not None:
        checks.operand("heads", heads, (batch,), checks.INDEX_DTYPES, device)
    checks.per_item("strengths", strengths, strength, batch, device)
    checks.normalization(normalize)
    checks.flag("mask_non_candidates", mask)


def _definition(
    scores: Tensor,
    queries: Tensor,
    embeddings: Tensor,
    tables: Tensor,
    heads: Tensor | None,
    strengths: Tensor | None,
    strength: float,
    k: int,
    top_p: float,
    renormalize: bool,
    limit: int,
    normalize: str,
    mask: bool,
) -> Tensor:
    ids, top_scores, counts = select_candidates.definition(scores, k, top_p, renormalize)
    ids, top_scores = ids[:, :limit].clamp(min=0), top_scores[:, :limit]
    heads = torch.zeros_like(counts) if heads is None else heads
    strengths = top_scores.new_full((), strength) if strengths is None else strengths.float()
    steered = (heads >= 0) & (heads < len(tables)) & (strengths != 0)
    with torch.autocast(scores.device.type, enabled=False):
        products = (embeddings[ids].float() @ queries.float()[:, :, None])[:, :, 0]
    values = tables[torch.where(steered, heads, 0)[:, None], ids].float() + products
    candidates = ids, top_scores, counts * steered
    return shift_logits.definition(scores, *candidates, values, strengths, 0.0, normalize, False, mask)


def _kernel(
    launch: Launch | None,
    scores: Tensor,
    queries: Tensor,
    embeddings: Tensor,
    tables: Tensor,
    heads: Tensor | None,
    strengths: Tensor | None,
    strength: float,
    k: int,
    top_p: float,
    renormalize: bool,
    limit: int,
    normalize: str,
    mask: bool,
) -> Tensor:
    out = scores.new_empty(scores.shape)
    if launch and k and out.numel():
        embeddings, row_stride = fields.strided(embeddings)
        rows = embeddings, fields.DTYPE_CODES[embeddings.dtype], embeddings.shape[1], *row_stride
        values = *rows, fields.floats(queries), fields.floats(tables), len(tables), fields.ids(heads)
        shift = fields.per_item(strengths, len(out)), strength, checks.NORMALIZATIONS.index(normalize), mask
        launch("head_shift", (*fields.score_rows(scores), k, top_p, renormalize, limit, *values, *shift, out))
    elif launch:
        out.copy_(scores.detach())
    return out


def _samples(dtype: torch.dtype) -> Iterator[tuple[Any, ...]]:
    head = numbers(3, 37), numbers(99, 37, dtype=dtype), numbers(2, 99), torch.tensor([1, 0, 0])
    yield numbers(3, 99, dtype=dtype), *head, torch.tensor([0.5, 0, -1]), 0.0, 9, 1.0, False, 9, "none", True


_op = define(
    "head_shift(Tensor scores, Tensor queries, Tensor embeddings, Tensor tables, Tensor? heads, "
    "Tensor? strengths, float strength, SymInt k, float top_p, bool renormalize, SymInt limit, "
    "str normalize, bool mask) -> Tensor",
    _check,
    _definition,
    _kernel,
    _samples,
)
