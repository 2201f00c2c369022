"""The `device` fixture runs a test once on every back end, and gives the device to put its tensors on."""

import ctypes
import functools
import os
import shlex
import subprocess
import tempfile
from pathlib import Path

import pytest
import torch

from steerx import _C
from steerx.ops import backends, build_info
from tests.emulator.backend import emulator

HERE = Path(__file__).parent
CSRC = HERE.parents[1] / "csrc"
CPU_KERNELS = ["avx512", "avx2", "portable"]


def table_address(library, getter):
    function = getattr(ctypes.CDLL(str(library)), getter)
    function.restype = ctypes.c_void_p
    return function()


@functools.cache
def simulated_avx512():
    """The AVX-512 source, compiled against avx512/immintrin.h."""
    compiler = shlex.split(f"{os.environ.get('CXX', 'c++')} {os.environ.get('CXXFLAGS', '')}")
    flags = ["-std=c++17", "-O1", "-w", "-Wno-psabi", "-shared", "-fPIC", "-DSTEERX_AVX512"]
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "avx512.so")
        sources = [f"-I{HERE / 'avx512'}", f"-I{CSRC}", CSRC / "cpu" / "isa.cpp"]
        subprocess.run([*compiler, *flags, *sources, "-o", library], check=True)
        return backends.cpu_backend(
            "avx512", _C.CpuKernels.at(table_address(library, "steerx_avx512_kernels"))
        )


def find_backend(name):
    if name == "pytorch":
        return backends.PYTORCH
    if name == "emulator":
        return emulator()
    if name in backends.CPU_BACKENDS:
        return backends.CPU_BACKENDS[name]
    if name == "avx512":
        return simulated_avx512()
    pytest.skip(f"this processor lacks {name}")


def activate(name):
    if name == "cuda":
        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA GPU")
        assert build_info()["in_use"]["cuda:0"] == "cuda", build_info()
        yield torch.device("cuda", 0)
    else:
        with backends.use_on_cpu(find_backend(name)):
            yield torch.device("cpu")


@pytest.fixture(params=["pytorch", *CPU_KERNELS, "emulator", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    yield from activate(request.param)


@pytest.fixture(params=["pytorch", *CPU_KERNELS, pytest.param("cuda", marks=pytest.mark.cuda)])
def real_device(request):
    """For ops without a CUDA kernel to emulate."""
    yield from activate(request.param)


@pytest.fixture(params=CPU_KERNELS)
def cpu_kernels(request):
    """For what only the CPU kernels do: runs a test once on each instruction set."""
    yield from activate(request.param)


@pytest.fixture
def two_threads():
    previous = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(previous)
