"""Builds steerx._C through ninja, in parallel and incrementally. The metadata is in pyproject.toml.

Whatever this machine cannot compile is left out, and steerx then runs those ops in PyTorch and says so.
STEERX_CUDA=0 skips the CUDA kernels, and STEERX_CUDA=1 fails the build without them. CXX, CXXFLAGS, LDFLAGS,
NVCCFLAGS, CUDA_HOME and MAX_JOBS have their usual meanings.
"""

import ctypes
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from dataclasses import dataclass
from pathlib import Path

import ninja
import pybind11
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

CSRC = Path(__file__).resolve().parent / "csrc"
ISA_SOURCE = CSRC / "cpu" / "isa.cpp"
CUDA = os.environ.get("STEERX_CUDA")

CXX_FLAGS = ["-std=c++17", "-O3", "-fPIC", "-fvisibility=hidden", "-Wall", "-Wextra"]
PYTHON_FLAGS = [f"-isystem{path}" for path in (pybind11.get_include(), sysconfig.get_path("include"))]
AVX2_FLAGS = ["-mavx2", "-mfma", "-mf16c"]
X86_ISAS = {
    "avx512": ["-DSTEERX_AVX512", *AVX2_FLAGS, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"],
    "avx2": ["-DSTEERX_AVX2", *AVX2_FLAGS],
}
NVCC_FLAGS = ["-std=c++17", "-O3", "-Xcompiler=-fPIC,-fvisibility=hidden"]
OLDEST_NVCC = (11, 8)  # the first with cudaLaunchKernelEx
# Each also serves the later GPUs of its major version. Any other GPU compiles the PTX when it first runs.
ARCHITECTURES = ["sm_75", "sm_80", "sm_90", "sm_100", "sm_120"]


@dataclass(frozen=True)
class Toolkit:
    nvcc: str
    major: int
    architectures: list[str]


def env_flags(name: str, default: str = "") -> list[str]:
    return shlex.split(os.environ.get(name) or default)


def output_of(*command: str, source: str = "") -> str | None:
    """None if the program is missing or fails."""
    try:
        return subprocess.run(command, input=source, capture_output=True, text=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError):
        return None


def has_compiler() -> bool:
    if sys.platform == "win32":
        return False
    probe = "#include <Python.h>\n#include <optional>\nstd::optional<int> value;"
    flags = ["-std=c++17", *env_flags("CXXFLAGS"), *PYTHON_FLAGS, "-fsyntax-only", "-xc++", "-"]
    return output_of(*env_flags("CXX", "c++"), *flags, source=probe) is not None


def driver_major() -> int:
    """The newest CUDA that this machine's driver runs, or 0 without a driver."""
    version = ctypes.c_int()
    try:
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    except OSError:
        return 0
    return version.value // 1000


def find_toolkits() -> list[Toolkit]:
    """In the order to try them: CUDA_HOME, NVIDIA's wheels, PATH. Those too new for the driver come last."""
    if CUDA == "0" or sys.platform != "linux":
        return []
    homes = [os.environ.get("CUDA_HOME"), *(f"{folder}/nvidia/cu13" for folder in sys.path)]
    programs = [*(f"{home}/bin/nvcc" for home in homes if home), "nvcc", "/usr/local/cuda/bin/nvcc"]
    toolkits = []
    for nvcc in dict.fromkeys(filter(None, map(shutil.which, programs))):
        release = re.search(r"release (\d+)\.(\d+)", output_of(nvcc, "--version") or "")
        if release and (int(release[1]), int(release[2])) >= OLDEST_NVCC:
            known = (output_of(nvcc, "--list-gpu-code") or "").split()
            toolkits.append(Toolkit(nvcc, int(release[1]), [name for name in ARCHITECTURES if name in known]))
    driver = driver_major()
    return sorted(toolkits, key=lambda toolkit: 0 < driver < toolkit.major)


def nvcc_command(toolkit: Toolkit) -> list[str]:
    # Of a CXX such as "ccache g++ -m64", nvcc can take only the compiler itself.
    compiler = [word for word in env_flags("CXX", "c++") if shutil.which(word)][-1]
    return [toolkit.nvcc, f"-ccbin={shutil.which(compiler)}"]


def compile_steps(toolkit: Toolkit | None) -> dict[str, tuple[Path, list[str]]]:
    """Object file -> its source and its compiler command."""
    cxx = [*env_flags("CXX", "c++"), *CXX_FLAGS]
    host = [*cxx, *env_flags("CXXFLAGS")]
    glue = [*cxx, "-O2", "-DNDEBUG", *env_flags("CXXFLAGS"), *PYTHON_FLAGS]  # -O3 only slows pybind11's build
    isas = {"portable": [], **(X86_ISAS if platform.machine() in ("x86_64", "amd64") else {})}

    steps = {"bindings.o": (CSRC / "bindings.cpp", glue)}
    steps |= {f"{isa}.o": (ISA_SOURCE, [*host, *flags]) for isa, flags in isas.items()}
    steps |= {f"cpu_{path.stem}.o": (path, host) for path in CSRC.glob("cpu/*.cpp") if path != ISA_SOURCE}
    defines = []
    if toolkit:
        # The kernels use nothing newer than Turing, so one PTX, compiled once, is assembled for every GPU.
        targets = f"-gencode=arch=compute_75,code=[{','.join([*toolkit.architectures, 'compute_75'])}]"
        device = [*nvcc_command(toolkit), *NVCC_FLAGS, targets, *env_flags("NVCCFLAGS")]
        steps |= {f"cuda_{path.stem}.o": (path, device) for path in CSRC.glob("cuda/*.cu")}
        names = " ".join(toolkit.architectures)
        defines = [f"-DSTEERX_CUDA_TOOLKIT={toolkit.major}", f'-DSTEERX_CUDA_ARCHITECTURES="{names}"']
    steps["api.o"] = (CSRC / "common" / "cuda_api.cpp", [*host, *defines])
    return dict(sorted(steps.items()))


def link_command(toolkit: Toolkit | None) -> list[str]:
    linker = env_flags("CXX", "c++")
    if sys.platform == "darwin":
        return [*linker, "-bundle", "-undefined", "dynamic_lookup", *env_flags("LDFLAGS")]
    if toolkit:
        # cudart is static and hidden, so the library loads without a driver and beside torch's own cudart.
        linker = [*nvcc_command(toolkit), "-cudart=static", "-forward-unknown-to-host-compiler"]
    return [*linker, "-shared", "-Xlinker", "--exclude-libs=ALL", *env_flags("LDFLAGS")]


def build(folder: Path, library: str, toolkit: Toolkit | None) -> bool:
    print(f"steerx: building with {toolkit.nvcc if toolkit else 'no CUDA kernels'}", file=sys.stderr)
    steps = compile_steps(toolkit)
    with (folder / "build.ninja").open("w") as file:
        writer = ninja.Writer(file, width=sys.maxsize)
        writer.rule("compile", "$tool -MD -MF $out.d -c $in -o $out", depfile="$out.d", deps="gcc")
        writer.rule("link", "$tool $in -ldl -o $out")
        for name, (source, command) in steps.items():
            writer.build(name, "compile", str(source), variables={"tool": ninja.escape(shlex.join(command))})
        linker = ninja.escape(shlex.join(link_command(toolkit)))
        writer.build(library, "link", list(steps), variables={"tool": linker})
    jobs = ["-j", os.environ["MAX_JOBS"]] if os.environ.get("MAX_JOBS") else []
    program = shutil.which("ninja", path=ninja.BIN_DIR) or "ninja"
    return subprocess.run([program, *jobs], cwd=folder).returncode == 0


class NinjaBuild(build_ext):
    def build_extension(self, ext: Extension) -> None:
        target = Path(self.get_ext_fullpath(ext.name))
        folder = Path(self.build_temp)
        folder.mkdir(parents=True, exist_ok=True)
        toolkits = find_toolkits() if CUDA == "1" else [*find_toolkits(), None]
        if not toolkits:
            raise CompileError("STEERX_CUDA=1, but there is no nvcc from 11.8 on in CUDA_HOME or on PATH")
        if not any(build(folder, target.name, toolkit) for toolkit in toolkits):
            raise CompileError(
                "steerx's kernels did not compile; see above. CXX=false installs without them."
            )
        target.parent.mkdir(parents=True, exist_ok=True)
        target.unlink(missing_ok=True)  # writing into a loaded library would crash its process
        shutil.copy(folder / target.name, target)


if has_compiler():
    setup(ext_modules=[Extension("steerx._C", sources=[])], cmdclass={"build_ext": NinjaBuild})
elif CUDA == "1":
    raise CompileError("STEERX_CUDA=1, but the kernels need Linux, a C++17 compiler and Python's headers")
else:
    print("steerx: no kernels, which need GCC or Clang with C++17 and Python's headers", file=sys.stderr)
    setup()
