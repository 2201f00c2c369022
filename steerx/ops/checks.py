"""Checks of the registered ops' arguments. Every back end runs them before it touches a pointer."""

from collections.abc import Collection

import torch
from torch import Tensor

# The order of these two is that of the enums in csrc/common/.
KERNEL_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
NORMALIZATIONS = ("none", "minmax", "softmax", "clamp", "center")

FLOAT_DTYPES = (*KERNEL_DTYPES, torch.float64)
INDEX_DTYPES = (torch.int32, torch.int64)
MAX_VOCAB = 2**31 - 1  # ids share a 64-bit key with their scores, and counts are int32
MAX_FLOAT32 = torch.finfo(torch.float32).max


def select_candidates(scores: Tensor, k: int, top_p: float, renormalize: bool) -> None:
    _scores(scores)
    if not 0 <= k <= scores.shape[1]:
        raise ValueError(f"k must be between 0 and the vocabulary size {scores.shape[1]}, got {k}")
    if not 0.0 < top_p <= 1.0:
        raise ValueError(f"top_p must be above 0 and at most 1, got {top_p}")


def candidate_margins(
    states: Tensor, weight: Tensor, biases: Tensor | None, bias: float, counts: Tensor | None
) -> None:
    if states.dim() != 3:
        raise ValueError(f"states must have shape [batch, candidates, hidden], got {list(states.shape)}")
    dtype("states", states, KERNEL_DTYPES)
    batch, _, hidden = states.shape
    device = states.device
    if weight.dim() not in (1, 2):
        raise ValueError(f"weight must have shape [hidden] or [probes, hidden], got {list(weight.shape)}")
    probes = weight.shape[0] if weight.dim() == 2 else 1
    operand("weight", weight, (probes, hidden) if weight.dim() == 2 else (hidden,), FLOAT_DTYPES, device)
    if biases is not None:
        operand("bias", biases, (probes,) if biases.dim() else (), FLOAT_DTYPES, device)
    _finite("bias", bias)
    if counts is not None:
        operand("counts", counts, (batch,), INDEX_DTYPES, device)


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
) -> None:
    _scores(scores)
    batch, device = scores.shape[0], scores.device
    candidate_values(ids, top_scores, counts, values, batch, device)
    if betas is not None:
        operand("beta", betas, (batch,) if betas.dim() else (), FLOAT_DTYPES, device)
    _finite("beta", beta)
    normalization(normalize)


def candidate_values(
    ids: Tensor, top_scores: Tensor, counts: Tensor, values: Tensor, batch: int, device: torch.device
) -> None:
    if ids.dim() != 2:
        raise ValueError(f"candidates.ids must have shape [batch, candidates], got {list(ids.shape)}")
    shape = (batch, ids.shape[1])
    operand("candidates.ids", ids, shape, INDEX_DTYPES, device)
    operand("candidates.scores", top_scores, shape, FLOAT_DTYPES, device)
    operand("candidates.counts", counts, (batch,), INDEX_DTYPES, device)
    operand("values", values, shape, FLOAT_DTYPES, device)


def normalization(normalize: str) -> None:
    if normalize not in NORMALIZATIONS:
        raise ValueError(f"normalize must be one of {', '.join(NORMALIZATIONS)}; got {normalize!r}")


def flag(name: str, value: object) -> None:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, got {value!r}")


def dense(name: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")
    if value.layout is not torch.strided or value.is_nested:
        raise TypeError(f"{name} must be a dense tensor")


def dtype(name: str, tensor: Tensor, dtypes: Collection[torch.dtype]) -> None:
    if tensor.dtype not in dtypes:
        raise TypeError(f"{name} must have dtype {' or '.join(map(str, dtypes))}, got {tensor.dtype}")
    dense(name, tensor)  # torch.ops.steerx.* can be called without the public functions' checks


def operand(
    name: str, tensor: Tensor, shape: tuple[int, ...], dtypes: Collection[torch.dtype], device: torch.device
) -> None:
    """Check a tensor whose shape and device follow from the op's first argument."""
    if tensor.shape != shape:
        raise ValueError(f"{name} must have shape {list(shape)}, got {list(tensor.shape)}")
    dtype(name, tensor, dtypes)
    if tensor.device != device:
        raise ValueError(f"{name} must be on device {device}, got {tensor.device}")


def score_matrix(scores: Tensor) -> None:
    if scores.dim() != 2:
        raise ValueError(f"scores must have shape [batch, vocabulary], got {list(scores.shape)}")


def _scores(scores: Tensor) -> None:
    score_matrix(scores)
    dtype("scores", scores, KERNEL_DTYPES)
    if scores.shape[1] > MAX_VOCAB:
        raise ValueError(f"scores may have at most {MAX_VOCAB} columns, got {scores.shape[1]}")


def _finite(name: str, value: float) -> None:
    if not -MAX_FLOAT32 <= value <= MAX_FLOAT32:
        raise ValueError(f"{name} must be finite in float32, got {value}")
