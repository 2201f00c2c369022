"""Which kernels run a tensor's ops, and how they are launched."""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd import profiler

try:
    import steerx._C as _C
except ModuleNotFoundError:
    warnings.warn(
        "steerx's kernels are not built in this folder, so its ops run in plain PyTorch. Use an installed "
        "steerx from another folder, or build them with `pip install -e .`",
        stacklevel=2,
    )
    _C = None  # type: ignore[assignment]

# Runs the named op on the fields of its struct in csrc/common/args.h, with tensors for pointers.
Launch = Callable[[str, tuple[Any, ...]], None]
# Told of each CPU launch, as observer(launch, op, fields). No dispatch mode sees those.
launch_observer: ContextVar[Callable[..., None] | None] = ContextVar("steerx_launches", default=None)


@dataclass(frozen=True)
class Backend:
    name: str
    launch: Launch | None  # None for the PyTorch definitions


def cpu_backend(name: str, kernels: _C.CpuKernels) -> Backend:
    def launch(op: str, fields: tuple[Any, ...]) -> None:
        if observer := launch_observer.get():
            observer(launch, op, fields)
        getattr(kernels, op)(fields, torch.get_num_threads())

    return Backend(name, launch)


def cuda_backend(name: str, kernels: _C.CudaKernels, device: torch.device) -> Backend:
    """Launches on the device's current stream. The tests' emulator passes the CPU as `device`."""

    def allocate(size: int) -> Tensor:
        # The allocator reuses this memory only for later work on the same stream.
        return torch.empty(size, dtype=torch.uint8, device=device)

    def launch(op: str, fields: tuple[Any, ...]) -> None:
        if device.type == "cpu":
            return getattr(kernels, op)(fields, 0, allocate)
        with torch.cuda._DeviceGuard(device.index):
            # The public current_stream() builds a Stream object, which takes longer than the launch.
            getattr(kernels, op)(fields, torch._C._cuda_getCurrentRawStream(device.index), allocate)

    return Backend(name, launch)


PYTORCH = Backend("pytorch", None)
_INSTRUCTION_SETS = _C.instruction_sets() if _C else {}
# Those that this processor can run, best first.
CPU_BACKENDS = {name: cpu_backend(name, kernels) for name, kernels in _INSTRUCTION_SETS.items() if kernels}
_cpu = next(iter(CPU_BACKENDS.values()), PYTORCH)


def backend_for(tensor: Tensor) -> Backend:
    if tensor.is_cpu:
        return _cpu
    return _gpu(tensor.get_device())[0] if tensor.is_cuda else PYTORCH


def direct_launch(tensor: Tensor) -> Launch | None:
    """The tensor's launcher, unless something that records or transforms ops needs to see the call."""
    if (
        torch.compiler.is_compiling()
        or type(tensor) is not Tensor
        or torch._C._len_torch_dispatch_stack()
        or torch._C._is_torch_function_mode_enabled()
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
        or profiler._is_profiler_enabled
    ):
        return None
    return backend_for(tensor).launch


@contextlib.contextmanager
def use_on_cpu(backend: Backend) -> Iterator[None]:
    """Run CPU tensors' ops on `backend`, in every thread. For tests and benchmarks."""
    global _cpu
    previous, _cpu = _cpu, backend
    try:
        yield
    finally:
        _cpu = previous


def build_info() -> dict[str, Any]:
    """The back ends that were built, the one that each device uses, and why a device has no kernels."""
    in_use = {"cpu": _cpu.name}
    notes = []
    if not _C:
        notes.append("the extension is not built")
    elif not _C.has_openmp():
        notes.append("cpu: torch has no OpenMP runtime, so the kernels use one thread")
    for index in range(torch.cuda.device_count()):
        backend, problem = _gpu(index)
        in_use[f"cuda:{index}"] = backend.name
        if problem:
            notes.append(f"cuda:{index}: {problem}")
    built = [*_INSTRUCTION_SETS, *(["cuda"] if _C and _C.cuda else [])]
    return {"built": built, "in_use": in_use, "notes": notes}


@functools.cache
def _gpu(index: int) -> tuple[Backend, str | None]:
    """A GPU's back end and, if that is PyTorch, the reason."""
    if not _C or not _C.cuda:
        return PYTORCH, "steerx was built without nvcc"
    if torch.version.hip:
        return PYTORCH, "the kernels need an NVIDIA GPU"
    with torch.cuda.device(index):
        problem = _C.cuda.check_device()
    return (PYTORCH if problem else cuda_backend("cuda", _C.cuda, torch.device("cuda", index))), problem
