"""Which kernels run a tensor's ops, and how they are launched."""

from __future__ import annotations

import contextlib
import threading
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd import profiler

from steerx.ops.trials import Launch, find_fault

try:
    import steerx._C as _C
except ModuleNotFoundError:
    _C = None  # type: ignore[assignment]

_OLDEST_GPU = (7, 5)  # Turing


@dataclass(frozen=True)
class Backend:
    name: str
    launch: Launch | None  # None for the PyTorch definitions
    note: str | None = None  # why there are no kernels, and the cure


def cpu_backend(name: str, kernels: _C.CpuKernels) -> Backend:
    methods = {op: getattr(kernels, op) for op in dir(kernels)}  # binding one takes as long as calling it

    def launch(op: str, fields: tuple[Any, ...]) -> None:
        methods[op](fields, torch.get_num_threads())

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

_CPU = torch.device("cpu")
_in_use: dict[torch.device, Backend] = {torch.device("meta"): PYTORCH}
_choosing = threading.Lock()


def backend_for(tensor: Tensor) -> Backend:
    return _in_use.get(tensor.device) or _first_use(tensor.device)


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
    previous, _in_use[_CPU] = _in_use.get(_CPU), backend
    try:
        yield
    finally:
        del _in_use[_CPU]
        _in_use.update({_CPU: previous} if previous else {})


def build_info() -> dict[str, Any]:
    """The back ends that were built, the one that each device uses, and why a device has no kernels.

    No GPU is opened for this. One that has not run an op yet is listed with the back end that it will try.
    """
    gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    backends = {_CPU: _in_use.get(_CPU) or _tried(_CPU)}
    backends |= {gpu: _in_use.get(gpu) or _untried(gpu) for gpu in gpus}
    notes = [f"{device}: {backend.note}" for device, backend in backends.items() if backend.note]
    if _C and not _C.has_openmp():
        notes.append("cpu: torch has no OpenMP runtime, so the kernels use one thread")
    return {
        "built": [*_INSTRUCTION_SETS, *(["cuda", *_C.cuda.architectures.split()] if _C and _C.cuda else [])],
        "in_use": {str(device): backend.name for device, backend in backends.items()},
        "notes": notes,
    }


def _first_use(device: torch.device) -> Backend:
    if device.type == "cuda" and torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        return PYTORCH  # a trial waits for the GPU, which a graph's capture forbids
    with _choosing:
        if device not in _in_use:
            _in_use[device] = _tried(device)
            if note := _in_use[device].note:
                warnings.warn(f"steerx's ops run in plain PyTorch on {device}: {note}", stacklevel=2)
        return _in_use[device]


def _tried(device: torch.device) -> Backend:
    backend = _untried(device)
    if not backend.launch:
        return backend
    kernels = _C.CpuKernels if device == _CPU else _C.CudaKernels
    with _syncs_allowed(device):
        fault = _in_new_thread(find_fault, backend.launch, device, lambda op: hasattr(kernels, op))
    if not fault:
        return backend
    return _fallback(
        f"the {backend.name} kernel of {fault}. Reinstall steerx on this machine, and if that does not help, "
        "report it with the output of `steerx info`."
    )


def _untried(device: torch.device) -> Backend:
    if device.type not in ("cpu", "cuda") or (device.type == "cuda" and torch.version.hip):
        return _fallback("the kernels need a CPU or an NVIDIA GPU. The results are the same without them.")
    if not _C:
        return _fallback(
            "the kernels are not built. Install steerx on Linux, WSL or macOS with a C++17 compiler and "
            "Python's headers; to import it from a clone, use `pip install -e .`"
        )
    if device.type == "cpu":
        return next(iter(CPU_BACKENDS.values()))
    if not _C.cuda:
        return _fallback("the CUDA kernels are not built. Reinstall steerx with STEERX_CUDA=1 set.")
    if _C.cuda.driver_version() < 1000 * (major := _C.cuda.toolkit):
        return _fallback(
            f"the kernels were built with CUDA {major}, which this driver is too old for. Update the driver, "
            f"or reinstall steerx with CUDA_HOME set to a CUDA {major - 1} toolkit."
        )
    if torch.cuda.get_device_capability(device) < _OLDEST_GPU:
        return _fallback("the kernels need a GPU from Turing (sm_75) on.")
    return cuda_backend("cuda", _C.cuda, device)


def _fallback(note: str) -> Backend:
    return Backend(PYTORCH.name, None, note)


def _in_new_thread(function: Callable[..., Any], *args: Any) -> Any:
    """Outside the caller's modes and autocast. An executor would refuse once the main thread has ended."""
    outcome: Future[Any] = Future()

    def run() -> None:
        try:
            outcome.set_result(function(*args))
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=run).start()
    return outcome.result()


@contextlib.contextmanager
def _syncs_allowed(device: torch.device) -> Iterator[None]:
    """Torch's alarm on host syncs covers every thread, and would take a trial for one of the caller's."""
    mode = torch.cuda.get_sync_debug_mode() if device.type == "cuda" else 0
    if mode:
        torch.cuda.set_sync_debug_mode(0)
    try:
        yield
    finally:
        if mode:
            torch.cuda.set_sync_debug_mode(mode)
