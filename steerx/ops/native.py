"""The ops on compiled kernels: allocate the outputs, bring the inputs into the kernels' form, and launch.

The arguments are already checked. Without `launch`, each function only allocates, as a fake kernel does.
"""

import torch
from torch import Tensor

from steerx.ops.backends import Launch
from steerx.ops.checks import KERNEL_DTYPES, MAX_VOCAB, NORMALIZATIONS

DTYPE_CODES = {dtype: code for code, dtype in enumerate(KERNEL_DTYPES)}


def select_candidates(
    launch: Launch | None, scores: Tensor, k: int, top_p: float, renormalize: bool
) -> tuple[Tensor, Tensor, Tensor]:
    batch, vocab = scores.shape
    device = scores.device
    ids = torch.empty(batch, k, dtype=torch.int64, device=device)
    top_scores = torch.empty(batch, k, dtype=torch.float32, device=device)
    counts = torch.empty(batch, dtype=torch.int32, device=device)
    if launch and batch and k:
        launch(
            "select_candidates",
            (*_rows(scores, batch, vocab), k, top_p, renormalize, ids, top_scores, counts),
        )
    elif launch:
        counts.zero_()
    return ids, top_scores, counts


def candidate_margins(
    launch: Launch | None,
    states: Tensor,
    weight: Tensor,
    biases: Tensor | None,
    bias: float,
    counts: Tensor | None,
) -> Tensor:
    batch, k, hidden = states.shape
    probes = weight.shape[:-1]
    margins = torch.empty(batch, k, *probes, dtype=torch.float32, device=states.device)
    if launch and margins.numel():
        width = probes[0] if probes else 1
        operands = (
            as_floats(weight),
            _per_item(biases, width),
            bias,
            None if counts is None else as_counts(counts),
        )
        sizes = batch, k, hidden, width
        launch(
            "candidate_margins", (states.contiguous(), DTYPE_CODES[states.dtype], *sizes, *operands, margins)
        )
    return margins


def shift_logits(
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
    batch, vocab = scores.shape
    out = torch.empty(batch, vocab, dtype=scores.dtype, device=scores.device)
    if launch and batch and vocab:
        candidates = ids.long().contiguous(), as_floats(top_scores), as_counts(counts)
        slots = ids.shape[1], *candidates, as_floats(values)
        settings = _per_item(betas, batch), beta, NORMALIZATIONS.index(normalize), invert, mask
        launch("shift_logits", (*_rows(scores, batch, vocab), *slots, *settings, out))
    return out


def _rows(scores: Tensor, batch: int, vocab: int) -> tuple[Tensor, int, int, int, int]:
    """The first five fields of a struct. Rows may lie apart, as those of logits[:, -1] do."""
    row_stride, column_stride = scores.stride()
    if column_stride != 1:
        scores, row_stride = scores.contiguous(), vocab
    return scores, DTYPE_CODES[scores.dtype], batch, vocab, row_stride


def as_floats(tensor: Tensor) -> Tensor:
    return (tensor if tensor.dtype is torch.float32 else tensor.float()).contiguous()


def _per_item(tensor: Tensor | None, size: int) -> Tensor | None:
    if tensor is None:
        return None
    return as_floats(tensor if tensor.numel() == size else tensor.expand(size))


def as_counts(counts: Tensor) -> Tensor:
    return (counts if counts.dtype is torch.int32 else counts.clamp(0, MAX_VOCAB).int()).contiguous()
