"""Registers the ops as torch.ops.steerx.*, for every device and for tracing."""

from collections.abc import Callable
from typing import Any

import torch

from steerx.ops import checks, native, reference
from steerx.ops.backends import backend_for

_LIBRARY = torch.library.Library("steerx", "FRAGMENT")


def define(
    schema: str, check: Callable[..., None], definition: Callable[..., Any], kernel: Callable[..., Any]
) -> Callable[..., Any]:
    """Register an op whose first argument decides the device, and return it.

    `check` and `definition` take the schema's arguments; `kernel` is a function like those of `native`.
    """
    name = _LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))

    def run(*args: Any) -> Any:
        try:
            check(*args)
        except AttributeError as error:  # the dispatcher takes None for any tensor
            raise TypeError(f"{name} got None for a tensor that it needs") from error
        launch = backend_for(args[0]).launch
        if launch:
            return kernel(launch, *args)
        with torch.no_grad():
            return definition(*args)

    def fake(*args: Any) -> Any:
        check(*args)
        return kernel(None, *args)

    _LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    _LIBRARY.impl(name, torch.library.fallthrough_kernel, "Autograd")  # the outputs never require grad
    torch.library.register_fake(f"steerx::{name}", fake, lib=_LIBRARY)
    return getattr(torch.ops.steerx, name).default


select_candidates = define(
    "select_candidates(Tensor scores, SymInt k, float top_p, bool renormalize) -> (Tensor, Tensor, Tensor)",
    checks.select_candidates,
    reference.select_candidates,
    native.select_candidates,
)
candidate_margins = define(
    "candidate_margins(Tensor states, Tensor weight, Tensor? biases, float bias, Tensor? counts) -> Tensor",
    checks.candidate_margins,
    reference.candidate_margins,
    native.candidate_margins,
)
shift_logits = define(
    "shift_logits(Tensor scores, Tensor ids, Tensor top_scores, Tensor counts, Tensor values, "
    "Tensor? betas, float beta, str normalize, bool invert, bool mask) -> Tensor",
    checks.shift_logits,
    reference.shift_logits,
    native.shift_logits,
)
