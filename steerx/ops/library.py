"""Registers an op as torch.ops.steerx.*, and gives eager calls a shorter way than torch's dispatcher."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from steerx.ops import trials
from steerx.ops.backends import _C, backend_for, direct_launch
from steerx.ops.trials import Launch

_LIBRARY = torch.library.Library("steerx", "FRAGMENT")
_MAX_SIGNATURES = 256  # remembered for each op; a calibration passes a new strength again and again

_Replay = Callable[[Launch, tuple[Any, ...]], Any]


def define(
    schema: str,
    check: Callable[..., None],
    definition: Callable[..., Any],
    kernel: Callable[..., Any],
    samples: trials.Samples = lambda dtype: (),
) -> Callable[..., Any]:
    """Register an op whose first argument decides the device, and return a function that calls it.

    Args:
        check: raises for bad arguments of the schema. It may read anything but the contents of tensors: a
            call that differs from a checked one only in those is not checked again.
        definition: the op in plain PyTorch, which the kernels must match and other devices run.
        kernel: `kernel(launch, *args)` allocates the outputs, converts the inputs and launches, and leaves
            all writing to the launch. With None for `launch` it only allocates, as a fake kernel does.
        samples: small arguments in a given dtype, on which each device's kernels are tried before use.
    """
    name = _LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))

    def run(*args: Any) -> Any:
        check(*args)
        if launch := backend_for(args[0]).launch:
            return kernel(launch, *args)
        with torch.no_grad():
            return definition(*args)

    def fake(*args: Any) -> Any:
        check(*args)
        return kernel(None, *args)

    _LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    _LIBRARY.impl(name, torch.library.fallthrough_kernel, "Autograd")  # the outputs never require grad
    torch.library.register_fake(f"steerx::{name}", fake, lib=_LIBRARY)
    trials.add(name, kernel, definition, samples)
    op = getattr(torch.ops.steerx, name).default
    replays: dict[bytes, _Replay] = {}

    def call(*args: Any) -> Any:
        launch = direct_launch(args[0])
        signature = launch and _C.signature(args)
        if not launch or not signature:
            if not torch.compiler.is_compiling():
                check(*args)  # the dispatcher's own error would not name a wrong argument
            return op(*args)
        if replay := replays.get(signature):
            return replay(launch, args)
        check(*args)
        if len(replays) >= _MAX_SIGNATURES:
            replays.clear()
        result, replays[signature] = _record(kernel, launch, args)
        return result

    return call


def _record(kernel: Callable[..., Any], launch: Launch, args: tuple[Any, ...]) -> tuple[Any, _Replay]:
    """Run `kernel`. Also return a function that does the same, sooner, for calls of the same signature."""
    launches = []

    def recording(op: str, fields: tuple[Any, ...]) -> None:
        launches.append((op, fields))
        launch(op, fields)

    def unchecked(launch: Launch, args: tuple[Any, ...]) -> Any:
        return kernel(launch, *args)

    result = kernel(recording, *args)
    if len(launches) != 1:
        return result, unchecked
    ((op, fields),) = launches
    single = isinstance(result, Tensor)
    outputs = (result,) if single else result

    # Each field is picked from the arguments, the new outputs and the fields that are not tensors.
    constants = tuple(field for field in fields if not isinstance(field, Tensor))
    pool = (*args, *outputs, *constants)
    places = {id(item): place for place, item in enumerate(pool)}
    tensors = [id(item) for item in pool if isinstance(item, Tensor)]
    if len(set(tensors)) < len(tensors) or any(id(field) not in places for field in fields):
        return result, unchecked  # one tensor was passed twice, or an input had to be converted
    pick = operator.itemgetter(*(places[id(field)] for field in fields))
    allocators = [
        functools.partial(torch.empty, *out.shape, dtype=out.dtype, device=out.device) for out in outputs
    ]

    def replay(launch: Launch, args: tuple[Any, ...]) -> Any:
        outputs: tuple[Tensor, ...] = ()
        for allocate in allocators:
            outputs += (allocate(),)
        launch(op, pick(args + outputs + constants))
        return outputs[0] if single else outputs

    return result, replay
