"""Builds the CUDA sources against the emulator, as a shared library for the CPU."""

import os
import shlex
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

EMULATOR = Path(__file__).parent
CSRC = EMULATOR.parents[1] / "csrc"

COMPILE = ["-std=c++17", "-O1", "-fPIC", "-fvisibility=hidden", "-fno-strict-aliasing", f"-I{EMULATOR}"]
COMPILE += ["-DSTEERX_CUDA_TOOLKIT=13", '-DSTEERX_CUDA_ARCHITECTURES="sm_75"']
# See shared_memory.cpp. ThreadSanitizer's own library is never linked.
REPORT_ACCESSES = ["-fsanitize=thread", "--param=tsan-instrument-func-entry-exit=0"]
# Such as "-g -fsanitize=address,undefined". They replace the access reports, which cannot be mixed with them.
SANITIZE = shlex.split(os.environ.get("STEERX_EMULATOR_FLAGS", ""))


def _compile(source, folder):
    output = folder / f"{source.stem}.o"
    # Only kernels are instrumented: the scheduler abandons stack frames, which ASan would keep poisoned.
    flags = (SANITIZE or REPORT_ACCESSES) if source.suffix == ".cu" else ["-O2"]
    subprocess.run(["g++", *COMPILE, *flags, "-x", "c++", "-c", source, "-o", output], check=True)
    return output


def compile_objects(sources, folder):
    """Object files by the name of their source."""
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return dict(pool.map(lambda source: (source.name, _compile(source, folder)), sources))


def all_sources():
    return [*(CSRC / "cuda").glob("*.cu"), CSRC / "common" / "cuda_api.cpp", *EMULATOR.glob("*.cpp")]


def link(objects, folder):
    library = folder / "emulated.so"
    subprocess.run(["g++", "-shared", *SANITIZE, *objects.values(), "-o", library], check=True)
    return library
