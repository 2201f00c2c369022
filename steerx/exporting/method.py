"""`steerx.export`: choosing a format, and checking what it wrote."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, get_args

import torch
from torch import Tensor

from steerx._support import storage
from steerx._support.arguments import check_choice
from steerx._support.cleanup import contained
from steerx.controls.control import Controls, listed
from steerx.exporting import ablation, adapter, checking, checkpoint, gguf, output
from steerx.exporting.plan import Job, Plan, Unfit
from steerx.hf.structure import evaluating, text_stack
from steerx.hooks.edits import applied
from steerx.ops import checks
from steerx.vectors import SteeringVector

Format = Literal["checkpoint", "adapter", "gguf"]

_SERVING = "steerx serve runs any control as it is"


@dataclass(frozen=True)
class Export:
    """What `export` wrote."""

    path: Path
    format: Format
    error: float  # how far its logits are from the steered model's, as a share of the plain model's distance
    departure: str | None  # how it differs from the vector, if it is an approximation

    def __str__(self) -> str:
        what = {"checkpoint": "a checkpoint", "adapter": "a PEFT adapter", "gguf": "a control vector"}
        how = f"It is an approximation: {self.departure}" if self.departure else "It is exact up to rounding"
        return (
            f"Wrote {what[self.format]} to {self.path}. {how}. "
            f"Its logits differ from the steered model's by {self.error:.2%} of the vector's effect."
        )


@contained
def export(
    model: Any,
    tokenizer: Any,
    control: Controls,
    path: storage.StrPath,
    *,
    format: Format | None = None,
    approximate: bool = False,
    force: bool = False,
) -> Export:
    """Write a vector, at its strength, into files that steer without steerx.

    What was written is loaded again, and its logits are compared with the steered model's. That takes the
    memory of a second model, on the CPU. If no format passes, ValueError says why and what would work, and
    nothing is left at ``path``. The model is not changed.

    Args:
        control: a vector that acts at all positions, or a list of such vectors to add up.
        path: a new folder, or a file that ends in .gguf.
        format: by default "gguf" for such a file, else "checkpoint" if the architecture has biases in the
            right places, else "adapter". An adapter is for the model that ``model``'s name loads, so it is
            refused if the weights have been changed since.
        approximate: accept the nearest form where none is exact. A projection is then removed from all that
            writes to the residual stream, and GGUF adds block 0's direction at block 1.
        force: replace an earlier export. Nothing else is ever replaced.
    """
    checks.flag("approximate", approximate)
    checks.flag("force", force)
    out, stack, vector = Path(path), text_stack(model), _vector_of(control)
    formats = _formats(out, format)
    vector.check_model(model)
    if stack.head is None or applied(stack):
        raise ValueError("model must be a language model with its head, and outside any vector.apply block")
    output.check_free(out, stack.model.name_or_path, force)
    job = Job(stack, tokenizer, vector, torch.tensor([tokenizer.encode(checking.TEXT)[:32]], device="cpu"))
    # Loading a model draws random numbers, and puts it on the default device.
    with evaluating(model), torch.random.fork_rng(devices=[]), torch.device("cpu"):
        plain = checking.own_logits(job)
        with vector.apply(model):
            steered = checking.own_logits(job)
        if not 0 < checking.distance(plain, steered) < torch.inf:
            raise ValueError("at this strength the vector changes nothing, or makes the model overflow")
        refused: dict[str, list[str]] = {}
        for each in formats:
            try:
                return _write(job, each, out, plain, steered, approximate, force)
            except Unfit as reason:
                refused.setdefault(str(reason), []).append(each)
        reasons = [f"Format {' or '.join(names)}: {reason}." for reason, names in refused.items()]
        reasons += _others(job, formats)
        raise ValueError(f"this vector cannot be exported. {' '.join(reasons)} {_SERVING}")


def _vector_of(control: Controls) -> SteeringVector:
    vectors: list[Any] = listed(control)
    if not vectors:
        raise ValueError("there is no control to export")
    for each in vectors:
        if not isinstance(each, SteeringVector):
            problem = f"only vectors can be exported, and this is a {type(each).__name__}"
        elif each.mode == "cap" or each.positions != "all":
            problem = f"weights act linearly and at every position, but this vector has {each.options}"
        else:
            continue
        raise ValueError(f"{problem}. steerx fit --method diffmean makes a plain vector, and {_SERVING}")
    vector: SteeringVector = sum(vectors[1:], vectors[0])
    return vector


def _formats(out: Path, format: Format | None) -> list[Format]:
    if format is None:
        return ["gguf"] if output.is_gguf(out) else ["checkpoint", "adapter"]
    check_choice("format", format, Format)
    if output.is_gguf(out) != (format == "gguf"):
        raise ValueError(f"the format gguf, and no other, is written to a path that ends in .gguf; got {out}")
    return [format]


def _plan(job: Job, format: Format) -> Plan:
    if job.vector.mode == "add" or format == "gguf":
        return {"checkpoint": checkpoint, "adapter": adapter, "gguf": gguf}[format].plan(job)
    if format == "adapter":
        raise Unfit("a projection is written only as a checkpoint")
    return ablation.plan(job)


def _write(
    job: Job, format: Format, out: Path, plain: Tensor, steered: Tensor, approximate: bool, force: bool
) -> Export:
    plan, expected, effect = _plan(job, format), steered, checking.distance(plain, steered)
    if plan.imitation:
        with plan.imitation():
            expected = checking.own_logits(job)
        if not approximate:
            raise Unfit(
                f"it cannot be exact. In the nearest form, {plan.departure}, which is off by "
                f"{checking.distance(expected, steered) / effect:.0%} of the vector's effect. "
                "--approximate, or approximate=True, writes that"
            )
    with output.staging(out) as draft:
        plan.write(draft)
        found = plan.logits(draft)
        checking.check_equal(found, expected, plain, job.stack.model.dtype, plan.doubt)
        error = checking.distance(found, steered) / effect
        output.check_free(out, job.stack.model.name_or_path, force)  # writing may have taken minutes
        output.publish(draft, out, {"format": format, "error": error, "departure": plan.departure})
    return Export(out, format, error, plan.departure)


def _others(job: Job, tried: list[Format]) -> Iterator[str]:
    """The other formats that have a place for the vector."""
    for format in get_args(Format):
        if format not in tried:
            with suppress(Unfit):
                how = "approximately" if _plan(job, format).departure else "exactly"
                yield f"Format {format} can hold it {how}."
