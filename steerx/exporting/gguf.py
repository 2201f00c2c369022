"""A vector as a llama.cpp control vector."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from pathlib import Path

from torch import Tensor

from steerx.exporting.checking import own_logits
from steerx.exporting.plan import Job, Plan, Unfit
from steerx.hf.identity import identify
from steerx.vectors import SteeringVector, files

_DEPARTURE = "llama.cpp cannot steer block 0, so that direction is added at block 1"


def plan(job: Job) -> Plan:
    if job.vector.mode != "add":
        raise Unfit("llama.cpp only adds vectors")
    directions = dict(job.vector.directions)
    first = directions.pop(0, None)
    if moved := first is not None and bool(first.any()):
        if len(job.stack.blocks) == 1:
            raise Unfit("llama.cpp cannot steer block 0")
        directions[1] = directions.get(1, 0) + first
    vector = replace(job.vector, directions=directions, identity=identify(job.stack.model))
    exact = Plan(lambda path: files.write_gguf(path, vector), partial(_logits, job))
    if not moved:
        return exact
    return replace(exact, departure=_DEPARTURE, imitation=partial(vector.apply, job.stack.model))


def _logits(job: Job, path: Path) -> Tensor:
    with SteeringVector.load(path).apply(job.stack.model):
        return own_logits(job)
