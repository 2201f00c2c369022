"""The ops behind `guidance`, with their arguments checked."""

from collections.abc import Callable
from typing import Any

import torch

from steerx.ops import checks, reference


def _checked(name: str) -> Callable[..., Any]:
    @torch.no_grad()
    def op(*args: Any) -> Any:
        getattr(checks, name)(*args)
        return getattr(reference, name)(*args)

    return op


select_candidates = _checked("select_candidates")
candidate_margins = _checked("candidate_margins")
shift_logits = _checked("shift_logits")
