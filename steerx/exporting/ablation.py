"""A projection in the weights: directional ablation by weight orthogonalisation (Arditi et al., 2024).

No weights do exactly what "project_out" does. That mode lets a block read the direction and takes it out of
the block's output, but a layer behind a norm cannot know how much to take. Weights can only never write it.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from steerx.exporting import weights
from steerx.exporting.checking import reloaded_logits
from steerx.exporting.plan import Job, Plan, Unfit
from steerx.hf.intercept import Handler
from steerx.vectors import formulas

_DEPARTURE = "the direction is removed from the embeddings and from every layer that writes to the residual"
_WHOLE = torch.tensor(1.0)


def plan(job: Job) -> Plan:
    stack = job.stack
    weights.check_plain(stack.model)
    unit, *others = map(formulas.unit_of, job.vector.directions.values())
    same = 1 + sum(bool(abs(unit @ other) > 1 - 1e-5) for other in others)
    if job.vector.strength != 1 or same < len(stack.blocks):
        raise Unfit(
            "weights can only remove one direction, whole and at every block, as does "
            f"SteeringVector(dict.fromkeys(range({len(stack.blocks)}), direction), mode='project_out')"
        )
    layers: dict[str, nn.Module] = {}
    for block, writers in job.writers.items():
        for writer in writers:
            layers[writer.path] = stack.model.get_submodule(writer.path)
            if not isinstance(layers[writer.path], nn.Linear | Conv1D):
                raise Unfit(f"block {block} writes through {writer.path}, which is no linear layer")
    outside = {*stack.decoder.modules()} - {*stack.blocks.modules()}
    for path, module in stack.model.named_modules():
        if module in outside and isinstance(module, nn.Embedding) and module.embedding_dim == stack.width:
            layers[path] = module
    return Plan(
        partial(_write, job, layers, unit),
        partial(reloaded_logits, job),
        _DEPARTURE,
        partial(_ablating, job, layers, unit),
    )


def _write(job: Job, layers: dict[str, Any], unit: Tensor, folder: Path) -> None:
    changed = {}
    for path, layer in layers.items():
        for name, weight in layer.named_parameters(path, recurse=False):
            outputs = 0 if isinstance(layer, nn.Linear) else -1
            rows = formulas.project_out(weight.cpu().movedim(outputs, -1), _WHOLE, unit)
            changed[name] = rows.movedim(-1, outputs).to(weight.dtype).contiguous()
    # The unembedding reads the direction as before, so it can no longer be the embeddings.
    weights.save(job, {"tie_word_embeddings": False}, changed, folder)


@contextmanager
def _ablating(job: Job, layers: dict[str, Any], unit: Tensor) -> Iterator[None]:
    """The blocks' outputs are projected too. That changes nothing unless a writer has been missed."""

    def projected(proceed: Handler, /, *args: Any, **kwargs: Any) -> Tensor:
        output = proceed(*args, **kwargs)
        return formulas.project_out(output, _WHOLE, unit.to(output.device)).to(output.dtype)

    with job.vector.apply(job.stack.model), job.stack.running((m, projected) for m in layers.values()):
        yield
