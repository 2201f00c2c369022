"""Encoding and decoding with a sparse autoencoder. Neither is differentiable. See docs/saes.md."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from steerx.ops import checks, sae_library, sae_reference
from steerx.ops.backends import _C, direct_launch
from steerx.ops.guidance import select_candidates
from steerx.ops.rule import positive_int
from steerx.ops.sae_product import product, rows_per_chunk

# Few SAEs have more latents active on a token. When one does, only the pass after the product is repeated.
_FIRST_CAPACITY = 256

_Slots = tuple[Tensor, Tensor, Tensor]  # ids, values and counts


@dataclass(frozen=True, eq=False)
class Latents:
    """Each token's active latents, in its first `counts` slots. The other slots hold id -1 and value 0."""

    ids: Tensor  # int64 [..., slots]
    values: Tensor  # float32 [..., slots]
    counts: Tensor  # int32 [...]; more than the slots only when a `capacity` was too small
    size: int  # how many latents the SAE has
    # float32 [..., 1], from an SAE that normalises its input: it decodes to x_hat * scale + shift.
    scale: Tensor | None = None
    shift: Tensor | None = None

    def to_dense(self) -> Tensor:
        """[..., size], with 0 for the inactive latents."""
        return sae_reference.to_dense(*_rows_of(self), self.size).view(*self.counts.shape, self.size)


def sae_encode(
    x: Tensor,
    W_enc: Tensor,
    b_enc: Tensor | None = None,
    *,
    threshold: Tensor | None = None,
    k: int | None = None,
    gate: tuple[Tensor, Tensor] | None = None,
    capacity: int | None = None,
) -> Latents:
    """The active latents of `x` [..., d], for `W_enc` [d, F] and `pre = x @ W_enc + b_enc`.

        ReLU                        z = relu(pre)
        JumpReLU (threshold [F])    z = relu(pre) where pre > threshold
        TopK (k)                    z = relu(pre) for the k largest, ties to the lowest id
        gate=(b_gate, r_mag)        z = relu(x @ W_enc * exp(r_mag) + b_enc) where x @ W_enc + b_gate > 0

    TopK gives k slots, highest first. The others give ids in ascending order, in as many slots as the
    busiest token needs, which waits for the device. With `capacity` there is no wait and exactly that many
    slots, and `counts` shows which tokens lost latents. A NaN is never active.
    """
    _check(x, W_enc, b_enc, threshold, k, gate)
    size, tokens = W_enc.shape[1], x.shape[:-1]
    k = None if k is None else min(positive_int("k", k), size)
    capacity = k if capacity is None else positive_int("capacity", capacity)
    sae_library.check_capacity(capacity or 0, size)
    scales = None
    if gate is not None:
        scales, threshold = _gate_as_threshold(*gate, b_enc)

    chunks = []
    for rows in x.detach().reshape(math.prod(tokens), x.shape[-1]).split(rows_per_chunk(x, W_enc)):
        if k is not None:
            best = select_candidates(product(rows, W_enc, b_enc), top_k=k)
            chunks.append(sae_library.sae_encode(best.scores, None, None, None, best.ids, capacity))
        else:
            chunks.append(_above_threshold(product(rows, W_enc), scales, b_enc, threshold, capacity))
    ids, values, counts = _join(chunks)
    shape = (*tokens, ids.shape[1])
    return Latents(ids.reshape(shape), values.reshape(shape), counts.reshape(tokens), size)


def sae_decode(latents: Latents, W_dec: Tensor, b_dec: Tensor | None = None) -> Tensor:
    """`latents.to_dense() @ W_dec + b_dec` in the dtype of `W_dec` [F, d], reading only the active rows.

    Sums are in float32. Slots past the count and ids outside [0, F) are ignored.
    """
    if not isinstance(latents, Latents):
        raise TypeError(f"latents must be the Latents of an encoding, got {type(latents).__name__}")
    if not isinstance(latents.size, (int, torch.SymInt)):
        raise TypeError(f"latents.size must be an int, got {type(latents.size).__name__}")
    if launch := direct_launch(latents.values):
        out = _C.try_sae_decode(
            launch, latents.ids, latents.values, latents.counts, latents.size, W_dec, b_dec
        )
        if out is not None:
            return out
    sae_library.check_matrix("W_dec", W_dec, "[latents, width]")
    if latents.size != W_dec.shape[0]:
        raise ValueError(f"latents come from an SAE of {latents.size} latents, but W_dec has {len(W_dec)}")
    if b_dec is not None:
        checks.dense("b_dec", b_dec)
    rows: Tensor = sae_library.sae_decode(*_rows_of(latents), W_dec, b_dec)
    return rows.view(*latents.counts.shape, W_dec.shape[1])


def _gate_as_threshold(b_gate: Tensor, r_mag: Tensor, b_mag: Tensor | None) -> tuple[Tensor, Tensor]:
    """Both paths rise with one product, so the gate opens where the magnitude passes a threshold."""
    scales = r_mag.float().exp()
    thresholds = -b_gate.float() * scales
    return scales, thresholds if b_mag is None else thresholds + b_mag.float()


def _above_threshold(
    products: Tensor,
    scales: Tensor | None,
    biases: Tensor | None,
    thresholds: Tensor | None,
    capacity: int | None,
) -> _Slots:
    operands = products, scales, biases, thresholds, None
    ids, values, counts = sae_library.sae_encode(*operands, capacity or _FIRST_CAPACITY)
    if capacity is not None:
        return ids, values, counts
    needed = int(counts.max()) if len(counts) else 0
    if needed > _FIRST_CAPACITY:
        return sae_library.sae_encode(*operands, needed)
    return ids[:, :needed].contiguous(), values[:, :needed].contiguous(), counts


def _join(chunks: list[_Slots]) -> _Slots:
    if len(chunks) == 1:
        return chunks[0]
    slots = max(ids.shape[1] for ids, _, _ in chunks)
    return (
        torch.cat([pad(ids, (0, slots - ids.shape[1]), value=-1) for ids, _, _ in chunks]),
        torch.cat([pad(values, (0, slots - values.shape[1])) for _, values, _ in chunks]),
        torch.cat([counts for _, _, counts in chunks]),
    )


def _rows_of(latents: Latents) -> _Slots:
    ids, values, counts = latents.ids, latents.values, latents.counts
    checks.dense("latents.ids", ids)
    checks.dense("latents.values", values)
    checks.dense("latents.counts", counts)
    if ids.dim() == 0:
        raise ValueError("latents.ids must have shape [..., slots], got []")
    sae_library.check_slots(ids, values, counts, ids.device)
    if ids.dim() == 2:
        return ids, values, counts
    shape = counts.numel(), ids.shape[-1]
    return ids.reshape(shape), values.reshape(shape), counts.reshape(-1)


def _check(
    x: Tensor,
    W_enc: Tensor,
    b_enc: Tensor | None,
    threshold: Tensor | None,
    k: int | None,
    gate: tuple[Tensor, Tensor] | None,
) -> None:
    sae_library.check_matrix("W_enc", W_enc, "[width, latents]")
    if not W_enc.numel():
        raise ValueError(f"W_enc must not be empty, got shape {list(W_enc.shape)}")
    checks.dense("x", x)
    width, size = W_enc.shape
    checks.operand("x", x, (*x.shape[:-1], width), (W_enc.dtype,), W_enc.device)
    sae_library.check_activation(threshold, k, gate)
    if gate is not None:
        sae_library.check_vectors(size, x.device, b_gate=gate[0], r_mag=gate[1])
    sae_library.check_vectors(size, x.device, b_enc=b_enc, threshold=threshold)
