"""From a token's active latents back to a hidden state."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from steerx.ops import checks, fields
from steerx.ops.library import define
from steerx.ops.rule import used_slots
from steerx.ops.sae.latents import Latents, check_slots
from steerx.ops.trials import Launch, numbers

_GATHERED_FLOATS = 2**20  # how much of the decoder the definition copies at a time


def sae_decode(latents: Latents, W_dec: Tensor, b_dec: Tensor | None = None) -> Tensor:
    """`latents.to_dense() @ W_dec + b_dec` in the dtype of `W_dec` [F, d], reading only the active rows.

    Sums are in float32. Slots past the count and ids outside [0, F) are ignored.

    A `W_dec` that is not contiguous is copied on each call.
    """
    if not isinstance(latents, Latents):
        raise TypeError(f"latents must be the Latents of an encoding, got {type(latents).__name__}")
    if not isinstance(latents.size, (int, torch.SymInt)):
        raise TypeError(f"latents.size must be an int, got {type(latents.size).__name__}")
    out: Tensor = _op(latents.ids, latents.values, latents.counts, W_dec, b_dec)
    if latents.size != W_dec.shape[0]:  # only now is W_dec known to be a matrix
        raise ValueError(f"latents come from an SAE of {latents.size} latents, but W_dec has {len(W_dec)}")
    return out


def _check(ids: Tensor, values: Tensor, counts: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    check_slots(ids, values, counts)
    _, width = checks.matrix("W_dec", weight, "latents", "width")
    checks.operand("W_dec", weight, weight.shape, checks.KERNEL_DTYPES, ids.device)
    if bias is not None:
        checks.operand("b_dec", bias, (width,), (weight.dtype,), ids.device)


def _definition(ids: Tensor, values: Tensor, counts: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    used = used_slots(ids, counts) & (ids < len(weight))
    ids = torch.where(used, ids, 0)
    out = weight.new_zeros(*counts.shape, weight.shape[1], dtype=torch.float32)
    step = max(1, _GATHERED_FLOATS // max(1, out.numel()))
    for first in range(0, ids.shape[-1] if len(weight) else 0, step):
        slots = slice(first, first + step)
        terms = weight[ids[..., slots]].float() * values[..., slots, None].float()
        out += terms.masked_fill_(~used[..., slots, None], 0.0).sum(-2)
    return (out if bias is None else out + bias.float()).to(weight.dtype)


def _kernel(
    launch: Launch | None, ids: Tensor, values: Tensor, counts: Tensor, weight: Tensor, bias: Tensor | None
) -> Tensor:
    out = weight.new_empty(*counts.shape, weight.shape[1])
    if launch and out.numel():
        active = fields.ids(ids), fields.floats(values), fields.counts(counts), counts.numel(), ids.shape[-1]
        decoder = weight.contiguous(), None if bias is None else bias.contiguous()
        launch("sae_decode", (*active, *decoder, fields.DTYPE_CODES[weight.dtype], *weight.shape, out))
    return out


def _samples(dtype: torch.dtype) -> Iterator[tuple[Any, ...]]:
    latents = torch.arange(22).view(2, 11), numbers(2, 11), torch.tensor([11, 3])
    yield *latents, numbers(22, 77, dtype=dtype), numbers(77, dtype=dtype)


_op = define(
    "sae_decode(Tensor ids, Tensor values, Tensor counts, Tensor weight, Tensor? bias) -> Tensor",
    _check,
    _definition,
    _kernel,
    _samples,
)
