"""What a vector's modes do to states ``[B, T, H]``. Any engine can run these."""

from __future__ import annotations

import torch
from torch import Tensor


def add(states: Tensor, strength: Tensor, direction: Tensor) -> Tensor:
    """``h + strength * direction``, summed in float32 and so rounded once."""
    return torch.addcmul(states, strength, direction)


def project_out(states: Tensor, strength: Tensor, unit: Tensor) -> Tensor:
    """``h - strength * (h . unit) * unit``"""
    return torch.addcmul(states, strength * _along(states, unit), unit, value=-1)


def cap(states: Tensor, strength: Tensor, unit: Tensor, threshold: Tensor) -> Tensor:
    """Activation capping: ``h - strength * max(h . unit - threshold, 0) * unit``"""
    return torch.addcmul(states, strength * (_along(states, unit) - threshold).relu(), unit, value=-1)


def unit_of(direction: Tensor) -> Tensor:
    """A zero direction stays zero."""
    return torch.nn.functional.normalize(direction.double(), dim=0, eps=1e-100).float()


def _along(states: Tensor, unit: Tensor) -> Tensor:
    return (states * unit).sum(dim=-1, keepdim=True)  # not a matrix product, which autocast would round
