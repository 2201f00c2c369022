"""Comparing the logits of what was written with the steered model's."""

from __future__ import annotations

import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from steerx.exporting.plan import Job, Unfit
from steerx.exporting.writers import rms
from steerx.hf.structure import preserving

TEXT = "The train left at 7:45, and nobody knew why. Could you tell me what happened next, and where it went?"


def logits_of(model: Any, ids: Tensor) -> Tensor:
    with preserving(model):
        logits: Tensor = model(input_ids=ids, use_cache=False).logits
    return logits[0].float().cpu()


def own_logits(job: Job) -> Tensor:
    return logits_of(job.stack.model, job.ids.to(job.stack.device))


def reloaded_logits(job: Job, folder: Path) -> Tensor:
    """By transformers alone, and on the CPU, since the model's own device may have no room for two."""
    model, offline = job.stack.model, {"local_files_only": True}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*lora_bias")  # that the adapter could not be merged
        loaded, report = type(model).from_pretrained(
            folder, dtype=model.dtype, output_loading_info=True, adapter_kwargs={**offline}, **offline
        )
    if wrong := sorted({*report["missing_keys"], *report["unexpected_keys"]}):
        raise Unfit(f"transformers does not read back {wrong[0]} as it was written")
    return logits_of(loaded, job.ids)


def distance(first: Tensor, second: Tensor) -> float:
    """Between logits ``[T, V]``, without each position's mean, which changes no probability."""
    difference = first - second
    return rms(difference - difference.mean(dim=-1, keepdim=True))


def check_equal(found: Tensor, expected: Tensor, plain: Tensor, dtype: torch.dtype, doubt: str) -> None:
    """Raise unless ``found`` is ``expected`` up to rounding, and clearly nearer to it than ``plain`` is."""
    error, effect = distance(found, expected), distance(plain, expected)
    rounding = max(1e-4, 8 * torch.finfo(dtype).eps) * rms(expected)
    if not error <= rounding:
        raise Unfit(f"its logits are off by {error:.2g}, where steering moves them by {effect:.2g}; {doubt}")
    if not error < effect / 2:
        raise Unfit(f"the vector's effect is lost in the rounding of {dtype}; load the model in float32")
