"""The emulator as a back end for CPU tensors, behind the Python launch code and bindings of real CUDA."""

import ctypes
import functools
import platform
import shutil
import tempfile
from pathlib import Path

import pytest
import torch

from steerx import _C
from steerx.ops import backends
from tests.emulator import build

POISON = 0xFE  # as in shared_memory.cpp
GUARD_BYTES = 256

_folder = tempfile.TemporaryDirectory()


class PoisonedKernels:
    """Poisons what a kernel must write, since torch.empty often returns the last call's right answer."""

    def __init__(self, kernels):
        self.kernels = kernels

    def __getattr__(self, op):
        kernel = getattr(self.kernels, op)

        def launch(fields, stream, allocate):
            guards = []

            def allocate_guarded(size):
                memory = _poison(allocate(size + GUARD_BYTES))
                guards.append(memory[size:])
                return memory[:size]

            for output in fields[-3:] if op in ("select_candidates", "sae_encode") else fields[-1:]:
                _poison(output)
            kernel(fields, stream, allocate_guarded)
            assert all(guard.eq(POISON).all() for guard in guards), "a write past the end of the workspace"

        return launch


def _poison(tensor):
    ctypes.memset(tensor.data_ptr(), POISON, tensor.nbytes)
    return tensor


@functools.cache
def _objects():
    if (platform.system(), platform.machine()) != ("Linux", "x86_64") or not shutil.which("g++"):
        pytest.skip("the emulator needs g++ on x86-64 Linux")
    return build.compile_objects(build.all_sources(), Path(_folder.name))


@functools.cache
def _library():
    return build.link(_objects(), Path(_folder.name))


def _load(path, seed):
    library = ctypes.CDLL(str(path))
    library.seed_emulator(seed)
    library.steerx_cuda_api.restype = ctypes.c_void_p
    kernels = PoisonedKernels(_C.CudaKernels.at(library.steerx_cuda_api()))
    return backends.cuda_backend("emulator", kernels, torch.device("cpu"))


def emulator(seed=1):
    """The kernels as they are. The seed fixes the order of blocks and threads from here on."""
    return _load(_library(), seed)


def emulator_with_edit(folder, unit, file, old, new):
    """The kernels with `old` replaced by `new` in one file of csrc/cuda, which `unit` is or includes."""
    objects = _objects()
    sources = shutil.copytree(build.CSRC, folder / "csrc") / "cuda"
    text = (sources / file).read_text()
    assert text.count(old) == 1, f"{file} has changed; plant the fault again"
    (sources / file).write_text(text.replace(old, new))
    return _load(build.link(objects | build.compile_objects([sources / unit], folder), folder), seed=1)
