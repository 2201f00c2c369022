"""The candidates' hidden states against linear probes."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from steerx.ops import checks, fields
from steerx.ops.library import define
from steerx.ops.rule import within_count
from steerx.ops.trials import Launch, numbers


def candidate_margins(
    states: Tensor, weight: Tensor, bias: Tensor | float | None = None, counts: Tensor | None = None
) -> Tensor:
    """Score `states` [B, K, H] against one probe [H] or several [P, H], accumulating in float32.

        margins[b, k, p] = dot(states[b, k], weight[p]) + bias[p] if k < counts[b] else 0

    Returns float32 [B, K] or [B, K, P].

    A weight that is not float32 is converted on every call.
    """
    biases, bias = checks.tensor_or_number("bias", 0.0 if bias is None else bias)
    return _op(states, weight, biases, bias, counts)


def _check(states: Tensor, weight: Tensor, biases: Tensor | None, bias: float, counts: Tensor | None) -> None:
    batch, _, hidden = checks.shape("states", states, "batch", "candidates", "hidden")
    checks.dtype("states", states, checks.KERNEL_DTYPES)
    checks.dense("weight", weight)
    if weight.dim() not in (1, 2):
        raise ValueError(f"weight must have shape [hidden] or [probes, hidden], got {list(weight.shape)}")
    checks.operand("weight", weight, (*weight.shape[:-1], hidden), checks.FLOAT_DTYPES, states.device)
    checks.per_item("bias", biases, bias, _probes(weight), states.device)
    if counts is not None:
        checks.operand("counts", counts, (batch,), checks.INDEX_DTYPES, states.device)


def _definition(
    states: Tensor, weight: Tensor, biases: Tensor | None, bias: float, counts: Tensor | None
) -> Tensor:
    with torch.autocast(states.device.type, enabled=False):
        margins = states.float() @ torch.atleast_2d(weight).float().T
    margins = margins + (bias if biases is None else biases.float())
    if counts is not None:
        margins = torch.where(within_count(counts, states.shape[1])[..., None], margins, 0.0)
    return (margins[..., 0] if weight.dim() == 1 else margins).contiguous()


def _kernel(
    launch: Launch | None,
    states: Tensor,
    weight: Tensor,
    biases: Tensor | None,
    bias: float,
    counts: Tensor | None,
) -> Tensor:
    margins = states.new_empty(*states.shape[:2], *weight.shape[:-1], dtype=torch.float32)
    if launch and margins.numel():
        probes = _probes(weight)
        rows = states.contiguous(), fields.DTYPE_CODES[states.dtype], *states.shape
        probe = probes, fields.floats(weight), fields.per_item(biases, probes), bias
        launch("candidate_margins", (*rows, *probe, fields.counts(counts), margins))
    return margins


def _probes(weight: Tensor) -> int:
    return weight.shape[0] if weight.dim() == 2 else 1


def _samples(dtype: torch.dtype) -> Iterator[tuple[Any, ...]]:
    yield numbers(2, 5, 77, dtype=dtype), numbers(5, 77), numbers(5), 0.0, torch.tensor([5, 2])


_op = define(
    "candidate_margins(Tensor states, Tensor weight, Tensor? biases, float bias, Tensor? counts) -> Tensor",
    _check,
    _definition,
    _kernel,
    _samples,
)
