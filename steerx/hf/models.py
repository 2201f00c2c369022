"""Loading a language model for the command line and the demo."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from steerx.hf.loading import load_pretrained

_OVERFLOW_IN_FLOAT16 = ("gemma2", "gemma3", "glm4")


def choose_device(name: str | None) -> torch.device:
    """The device of that name, or the best available."""
    if name is None:
        return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError) as error:  # a torch built without CUDA asserts
        raise ValueError(f"device {name!r} is not available: {error}") from error


def usual_dtype(device: torch.device, config: Any) -> str:
    """The checkpoint's own ("auto"), unless the device would have to emulate it."""
    if device.type == "cpu":  # most have no fast half precision
        return "float32"
    own = config.dtype or config.get_text_config().dtype
    if device.type != "cuda" or own != torch.bfloat16 or torch.cuda.get_device_capability(device) >= (8, 0):
        return "auto"
    return "float32" if config.model_type.startswith(_OVERFLOW_IN_FLOAT16) else "float16"


def load_model(
    name: str, device: torch.device, dtype: str | None = None, device_map: str | None = None
) -> tuple[Any, Any]:
    """The model, on ``device`` unless ``device_map`` splits it, and a tokenizer that pads on the left."""
    model, tokenizer = load_pretrained(
        (AutoModelForCausalLM, AutoModelForImageTextToText),
        name,
        "language model",
        dtype=dtype or partial(usual_dtype, device),
        device_map=device_map,
    )
    tokenizer.padding_side = "left"
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return model if device_map else model.to(device), tokenizer
