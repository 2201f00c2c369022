"""Loading a language model for the command line and the demo."""

from __future__ import annotations

from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from steerx.hf.loading import load_pretrained


def choose_device(name: str | None) -> torch.device:
    """The device of that name, or the best available."""
    if name is None:
        return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError) as error:  # a torch built without CUDA asserts
        raise ValueError(f"device {name!r} is not available: {error}") from error


def load_model(
    name: str, device: torch.device, dtype: str | None = None, device_map: str | None = None
) -> tuple[Any, Any]:
    """The model, on ``device`` unless ``device_map`` splits it, and a tokenizer that pads on the left."""
    dtype = dtype or ("float32" if device.type == "cpu" else "auto")  # most CPUs have no fast half precision
    model, tokenizer = load_pretrained(
        (AutoModelForCausalLM, AutoModelForImageTextToText),
        name,
        "language model",
        dtype=dtype,
        device_map=device_map,
    )
    tokenizer.padding_side = "left"
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return model if device_map else model.to(device), tokenizer
