"""Saving a model with other weights and settings, while the caller's model stays as it is."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from steerx.exporting.plan import Job, Unfit
from steerx.hf.parallel import is_sharded


def check_no_adapter(model: Any) -> None:
    if any(hasattr(module, "base_layer") for module in model.modules()):
        raise Unfit("the model has a PEFT adapter, which must first be merged with merge_and_unload()")


def check_plain(model: Any) -> None:
    """Raise unless the model's state dict is an ordinary checkpoint."""
    check_no_adapter(model)
    if getattr(model, "is_quantized", False):
        raise Unfit("the model is quantised")
    if any(weight.is_meta or is_sharded(weight) for weight in model.parameters()):
        raise Unfit("some of the model's weights are offloaded or sharded")


def skeleton(model: Any, settings: Mapping[str, Any]) -> Any:
    """A model of the same class without weights. ``settings`` replace those of its text stack."""
    config = copy.deepcopy(model.config)
    for each in config, config.get_text_config(decoder=True):
        each.update({name: value for name, value in settings.items() if hasattr(each, name)})
    with torch.device("meta"):
        return type(model)(config)


def save(job: Job, settings: Mapping[str, Any], changed: Mapping[str, Tensor], folder: Path) -> None:
    """Write the model and its tokenizer. Any weight that only ``settings`` bring about is zero."""
    model = job.stack.model
    new, state = skeleton(model, settings), _narrowed(model.state_dict())
    dtype = next(weight.dtype for weight in state.values() if weight.is_floating_point())
    added = {name: weight for name, weight in new.state_dict().items() if name not in state}
    zeros = {name: torch.zeros(weight.shape, dtype=dtype) for name, weight in added.items()}
    new.load_state_dict({**state, **zeros, **changed}, assign=True)
    new.tie_weights()
    new.save_pretrained(folder)
    # save_pretrained refuses some generation settings that published models have.
    model.generation_config.to_json_file(folder / "generation_config.json")
    job.tokenizer.save_pretrained(folder)


def _narrowed(state: dict[str, Tensor]) -> dict[str, Tensor]:
    """The weights in half precision if that loses nothing, as when they were widened to run on a CPU."""
    wide = {name: weight for name, weight in state.items() if weight.dtype == torch.float32}
    for dtype in torch.bfloat16, torch.float16:
        if all(torch.equal(weight.to(dtype).float(), weight) for weight in wide.values()):
            return {**state, **{name: weight.to("cpu", dtype) for name, weight in wide.items()}}
    return state
