"""What a command runs on: the model, its device and torchrun's ranks. Importing this takes seconds."""

from __future__ import annotations

import atexit
import os
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from huggingface_hub import logging as hub_logging
from transformers.utils import logging

from steerx.cli import console
from steerx.hf.models import choose_device, load_model


@contextmanager
def loaded(options: Namespace) -> Iterator[tuple[Any, Any, Any]]:
    """The model, its tokenizer, and the process group or None."""
    device = choose_device(options.device)
    if console.is_launched() and device.type == "cuda":
        if options.device_map or options.device not in (None, "cuda"):
            raise ValueError("under torchrun each rank takes one GPU; leave out --device and --device-map")
        device = choose_device(f"cuda:{os.environ['LOCAL_RANK']}")
        torch.cuda.set_device(device)
    group = _group(device)
    with quiet_transformers():
        console.status(options, f"Loading {options.model} on {options.device_map or device}")
        yield *load_model(options.model, device, options.dtype, options.device_map), group


def _group(device: torch.device) -> Any:
    if not console.is_launched():
        return None
    if not dist.is_initialized():  # once for the process: a second group would read the first one's addresses
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
        atexit.register(dist.destroy_process_group)
    return dist.group.WORLD


@contextmanager
def quiet_transformers() -> Iterator[None]:
    """Without its log and bars, and the hub's log. The hub's download bars stay."""
    logs = {"TRANSFORMERS_VERBOSITY": logging, "HF_HUB_VERBOSITY": hub_logging}
    levels = {log: log.get_verbosity() for variable, log in logs.items() if variable not in os.environ}
    hook = logging.set_tqdm_hook(lambda bar, args, kwargs: bar(*args, **{**kwargs, "disable": True}))
    for log in levels:
        log.set_verbosity_error()
    try:
        yield
    finally:
        for log, level in levels.items():
            log.set_verbosity(level)
        logging.set_tqdm_hook(hook)
