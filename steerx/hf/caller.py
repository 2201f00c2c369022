"""Finding the ``generate`` call that a logits processor is running in.

A processor is given token ids and scores, but needs the padding mask and the cache. They are read from
generate's stack frames. A hook could see them too, but it would have to stay on the model, in every
thread and every copy, and guess which forward belongs to which call.
"""

from __future__ import annotations

import inspect
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from types import FrameType
from typing import Any

from transformers import GenerationMixin

_GENERATE = inspect.unwrap(GenerationMixin.generate).__code__
# Loops that call processors once a token, with `model_kwargs` ready for the next forward.
_LOOPS = {
    inspect.unwrap(GenerationMixin._sample).__code__: "input_ids",
    inspect.unwrap(GenerationMixin._beam_search).__code__: "flat_running_sequences",
}


@dataclass(frozen=True, eq=False)
class Caller:
    """The local variables of generate, and of its decoding loop if that is one we know."""

    call: Mapping[str, Any]
    loop_kwargs: Mapping[str, Any] | None = None
    loop_ids: Any = None

    @property
    def prepared(self) -> bool:
        """False if generate handed the call on to code from elsewhere before it prepared the inputs."""
        return "input_ids_length" in self.call


def find_caller() -> Caller | None:
    """The innermost generate call on this thread's stack."""
    frame: FrameType | None = sys._getframe(1)
    loop: tuple[Any, ...] = ()
    while frame is not None:
        if frame.f_code is _GENERATE:
            return Caller(frame.f_locals, *loop)
        if frame.f_code in _LOOPS and not loop:
            variables = frame.f_locals
            loop = (variables["model_kwargs"], variables.get(_LOOPS[frame.f_code]))
        frame = frame.f_back
    return None
