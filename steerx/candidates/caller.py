"""Finding the ``generate`` call that something of steerx's has been dropped into.

A processor is given token ids and scores, but needs the padding mask and the cache. They are read from
generate's stack frames. A hook could see them too, but it would have to stay on the model, in every
thread and every copy, and guess which forward belongs to which call.

The names of those local variables are not public. Without the loop's, a processor keeps a cache of its own,
which is exact and slower. Without generate's, it raises.
"""

from __future__ import annotations

import inspect
import sys
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from types import FrameType
from typing import Any

import transformers
from torch import Tensor
from transformers import GenerationMixin

from steerx._support.cleanup import setting

_VARIABLES = ("self", "generation_config", "input_ids", "model_kwargs", "logits_processor")
# Loops that call processors once a token, with `model_kwargs` ready for the next forward, and their texts.
_LOOPS = {"_sample": "input_ids", "_beam_search": "flat_running_sequences"}


@dataclass(frozen=True, eq=False)
class Caller:
    """A call of generate, and the step of its decoding loop if that is one we know."""

    model: Any
    config: Any
    prompt: Tensor
    kwargs: Mapping[str, Any]
    processors: Any
    loop_kwargs: Mapping[str, Any] | None = None
    loop_ids: Any = None


_announced: ContextVar[Caller | None] = ContextVar("steerx_caller", default=None)


def announcing(caller: Caller) -> AbstractContextManager[None]:
    """A block in which steerx itself runs a loop of transformers', and so knows the call already."""
    return setting(_announced, caller)


def find_caller() -> Caller | None:
    """The innermost generate call on this thread's stack, unless it has handed over to unknown code."""
    loop: dict[str, Any] = {}
    for name, frame in _frames():
        variables = frame.f_locals
        if name == "generate":
            known = _announced.get()
            if known is not None and any(value is known.config for value in variables.values()):
                return replace(known, **loop)
            if isinstance(variables.get("custom_generate"), str):  # it has prepared nothing
                return None
            return Caller(*_read(variables, _VARIABLES), **loop)
        if not loop and {"model_kwargs", _LOOPS[name]} <= variables.keys():
            loop = {"loop_kwargs": variables["model_kwargs"], "loop_ids": variables[_LOOPS[name]]}
    return None


def withheld_arguments() -> dict[str, Any]:
    """The arguments that the innermost generate call keeps from a ``custom_generate`` function."""
    names = ("streamer", "synced_gpus")
    frame = next((frame for name, frame in _frames() if name == "generate"), None)
    return {} if frame is None else dict(zip(names, _read(frame.f_locals, names), strict=True))


def _frames() -> Iterator[tuple[str, FrameType]]:
    """The frames of generate and of its loops, innermost first."""
    known = (name for name in ("generate", *_LOOPS) if hasattr(GenerationMixin, name))
    names = {id(inspect.unwrap(getattr(GenerationMixin, name)).__code__): name for name in known}
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        name = names.get(id(frame.f_code))
        if (
            frame.f_code.co_name == "generate"
            and frame.f_globals.get("__name__") == GenerationMixin.__module__
        ):
            name = "generate"  # also where another library has wrapped it
        if name is not None:
            yield name, frame
        frame = frame.f_back


def _read(variables: Mapping[str, Any], names: tuple[str, ...]) -> list[Any]:
    if missing := [name for name in names if name not in variables]:
        raise RuntimeError(
            f"steerx cannot follow model.generate in transformers {transformers.__version__}, which has no "
            f"variable {missing[0]}. Use steerx.generate(model, ..., control=...), which does not need it"
        )
    return [variables[name] for name in names]
