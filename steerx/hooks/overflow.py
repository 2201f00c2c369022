"""Noticing, in transformers' own loops, that a steered model's logits have become NaN."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

_MESSAGE = "scores contain NaN: the steered model has overflowed; lower the strength"


def check_logits(logits: Tensor) -> None:
    if logits[:, -1].amax().isnan():
        raise ValueError(_MESSAGE)


class Overflow:
    """`check_logits` as a stopping criterion, which rides on the loop's own wait for an accelerator."""

    def __init__(self, device: torch.device) -> None:
        self._seen = torch.zeros((), dtype=torch.bool, device=device)

    def note(self, logits: Tensor) -> None:
        self._seen = self._seen | logits[:, -1].amax().isnan().to(self._seen.device)
        logits.nan_to_num_(0.0, torch.inf, -torch.inf)  # sampling from NaN would end the CUDA context

    def __call__(self, input_ids: Tensor, scores: Any, **kwargs: Any) -> Tensor:
        return self._seen.to(input_ids.device).expand(len(input_ids))

    def check(self) -> None:
        if self._seen:
            raise ValueError(_MESSAGE)


def can_be_stopped(model: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Whether this call of generate runs a loop of transformers' that takes a further criterion by name."""
    configs = (*args[1:], kwargs.get("generation_config"), model.generation_config)
    caches = [
        kwargs.get("cache_implementation"),
        *(getattr(c, "cache_implementation", None) for c in configs),
    ]
    return len(args) < 3 and kwargs.get("custom_generate") is None and "paged" not in caches
