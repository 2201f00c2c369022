"""The logit lens: which tokens a direction in the residual stream promotes."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from steerx._support.arguments import check_count, check_tokenizer
from steerx.hf.structure import evaluating, text_stack
from steerx.lens.unembedding import unembedding
from steerx.ops import checks, select_candidates

_MAX_LOGITS = 1 << 24  # held at once: 64 MB in float32
_CPU_ROWS = 128  # a CPU gains nothing from more, and pays to page in their logits


@dataclass(frozen=True)
class TopTokens:
    """The best tokens of each of n directions, highest first."""

    ids: Tensor  # int64 [n, k], on the CPU
    logits: Tensor  # float32 [n, k], on the CPU
    tokens: list[tuple[str, ...]]  # their texts


def logit_lens(
    model: Any, tokenizer: Any, rows: Tensor, top_k: int = 5, *, chunk_size: int | None = None
) -> TopTokens:
    """Pass each of ``rows [n, H]`` through the model's own final norm and unembedding.

    Biases, which every row would share, are left out, and so are ids that the tokenizer does not have.

    Any capping or scaling of the logits is left out too.

    Args:
        chunk_size: how many rows' logits exist at once. By default, at most 64 MB of them.
    """
    stack = text_stack(model)
    check_tokenizer(tokenizer)
    check_count("top_k", top_k, 1)
    if chunk_size is not None:
        check_count("chunk_size", chunk_size, 1)
    checks.dense("rows", rows)
    checks.dtype("rows", rows, checks.FLOAT_DTYPES)
    if rows.ndim != 2 or rows.shape[1] != stack.width:
        raise ValueError(f"rows must have shape [n, {stack.width}], got {list(rows.shape)}")
    known, best = len(tokenizer), []
    rows_at_once = max(1, _MAX_LOGITS // stack.vocabulary)
    if stack.device.type == "cpu":
        rows_at_once = min(rows_at_once, _CPU_ROWS)
    with evaluating(stack.model):
        unembed = unembedding(stack)
        for chunk in rows.split(int(chunk_size or rows_at_once)):
            found = select_candidates(unembed(chunk)[:, :known].float(), top_k=int(top_k))
            if not found.scores.isfinite().all():
                raise ValueError("rows must be finite in the model's dtype, but gave NaN or infinite logits")
            best.append(found)
    ids, logits = (torch.cat([found[field] for found in best]).cpu() for field in range(2))
    texts = {token: tokenizer.decode([token]) for token in ids.unique().tolist()}
    return TopTokens(ids, logits, [tuple(texts[token] for token in row) for row in ids.tolist()])
