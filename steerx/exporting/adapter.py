"""A vector as a PEFT adapter: LoRA whose matrices are zero, and whose biases are the directions."""

from __future__ import annotations

import os
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from steerx._support.extras import require
from steerx._support.folders import pinned
from steerx.exporting.checking import reloaded_logits
from steerx.exporting.plan import Job, Plan, Unfit
from steerx.exporting.weights import check_no_adapter


def plan(job: Job) -> Plan:
    model = job.stack.model
    check_no_adapter(model)
    biases = job.biases(
        lambda path: isinstance(model.get_submodule(path), nn.Linear | Conv1D), "which is no linear layer"
    )
    base = pinned(model.name_or_path)
    if base is None or (os.path.isabs(base) and not os.path.isdir(base)):
        raise Unfit(
            "an adapter names its base model, and this one is in no folder; save it and load it again"
        )
    try:
        require("peft", "export")
    except ImportError as error:
        raise Unfit(str(error)) from error
    doubt = f"if the model has been changed since it was loaded from {base}, save it and load it again"
    return Plan(partial(_write, job, str(base), biases), partial(reloaded_logits, job), doubt=doubt)


def _write(job: Job, base: str, biases: dict[str, Tensor], folder: Path) -> None:
    from peft import LoraConfig

    layers = {path: job.stack.model.get_submodule(path) for path in biases}
    tensors: dict[str, Tensor] = {}
    for path, layer in layers.items():
        inputs = layer.nx if isinstance(layer, Conv1D) else layer.in_features
        tensors |= {
            f"base_model.model.{path}.lora_A.weight": torch.zeros(1, inputs),
            f"base_model.model.{path}.lora_B.weight": torch.zeros(job.stack.width, 1),
            f"base_model.model.{path}.lora_B.bias": biases[path],
        }
    config = LoraConfig(
        task_type="CAUSAL_LM",
        base_model_name_or_path=base,
        inference_mode=True,
        r=1,
        lora_alpha=1,
        lora_bias=True,
        target_modules=list(biases),
        fan_in_fan_out=any(isinstance(layer, Conv1D) for layer in layers.values()),
    )
    config.save_pretrained(os.fspath(folder))
    save_file(tensors, folder / "adapter_model.safetensors", metadata={"format": "pt"})
    job.tokenizer.save_pretrained(folder)
