"""Builds steerx._C through ninja, in parallel and incrementally. The metadata is in pyproject.toml.

STEERX_CUDA=0 skips the CUDA kernels and STEERX_CUDA=1 insists on them; by default they are built when nvcc
is found. CXX, CXXFLAGS, LDFLAGS, NVCCFLAGS, CUDA_HOME and MAX_JOBS have their usual meanings.
"""

import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import ninja
import pybind11
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

CSRC = Path(__file__).resolve().parent / "csrc"
ISA_SOURCE = CSRC / "cpu" / "isa.cpp"

CXX_FLAGS = ["-std=c++17", "-O3", "-fPIC", "-fvisibility=hidden", "-Wall", "-Wextra"]
AVX2_FLAGS = ["-mavx2", "-mfma", "-mf16c"]
X86_ISAS = {
    "avx512": ["-DSTEERX_AVX512", *AVX2_FLAGS, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"],
    "avx2": ["-DSTEERX_AVX2", *AVX2_FLAGS],
}
NVCC_FLAGS = [
    "-std=c++17",
    "-O3",
    "-Xcompiler=-fPIC,-fvisibility=hidden",
    "-gencode=arch=compute_80,code=sm_80",
    "-gencode=arch=compute_90,code=[sm_90,compute_90]",  # newer GPUs compile the PTX
]


def env_flags(name: str, default: str = "") -> list[str]:
    return shlex.split(os.environ.get(name) or default)


def find_nvcc() -> str | None:
    wanted = os.environ.get("STEERX_CUDA")
    if wanted == "0":
        return None
    home = os.environ.get("CUDA_HOME")
    nvcc = shutil.which("nvcc", path=f"{home}/bin") if home else None
    nvcc = nvcc or shutil.which("nvcc") or shutil.which("/usr/local/cuda/bin/nvcc")
    if wanted == "1" and not nvcc:
        raise CompileError("STEERX_CUDA=1, but nvcc is neither in CUDA_HOME nor on PATH")
    return nvcc


def compile_steps(cxx: list[str], nvcc: str | None) -> dict[str, tuple[Path, list[str]]]:
    """Object file -> its source and its compiler command."""
    host = [*cxx, *CXX_FLAGS, *env_flags("CXXFLAGS")]
    glue = [*cxx, *CXX_FLAGS, "-O2", "-DNDEBUG", *env_flags("CXXFLAGS")]  # -O3 only slows pybind11's build
    python = [f"-isystem{path}" for path in (pybind11.get_include(), sysconfig.get_path("include"))]
    with_cuda = ["-DSTEERX_WITH_CUDA"] if nvcc else []
    isas = {"portable": [], **(X86_ISAS if os.uname().machine in ("x86_64", "amd64") else {})}

    steps = {"bindings.o": (CSRC / "bindings.cpp", [*glue, *python, *with_cuda])}
    steps |= {f"{isa}.o": (ISA_SOURCE, [*host, *flags]) for isa, flags in isas.items()}
    steps |= {f"cpu_{path.stem}.o": (path, host) for path in CSRC.glob("cpu/*.cpp") if path != ISA_SOURCE}
    if nvcc:
        device = [nvcc, *NVCC_FLAGS, *env_flags("NVCCFLAGS")]
        steps |= {f"cuda_{path.stem}.o": (path, device) for path in CSRC.glob("cuda/*.cu")}
        steps["api.o"] = (CSRC / "common" / "cuda_api.cpp", host)
    return dict(sorted(steps.items()))


def link_command(cxx: list[str], nvcc: str | None) -> list[str]:
    if sys.platform == "darwin":
        return [*cxx, "-bundle", "-undefined", "dynamic_lookup", *env_flags("LDFLAGS")]
    # cudart is static and hidden, so the library loads without a driver and beside torch's own cudart.
    linker = [nvcc, "-cudart=static", "-forward-unknown-to-host-compiler"] if nvcc else cxx
    return [*linker, "-shared", "-Xlinker", "--exclude-libs=ALL", *env_flags("LDFLAGS")]


def write_ninja_file(path: Path, library: str, nvcc: str | None) -> None:
    cxx = env_flags("CXX", "c++")
    steps = compile_steps(cxx, nvcc)
    with path.open("w") as file:
        writer = ninja.Writer(file, width=sys.maxsize)
        writer.rule("compile", "$tool -MD -MF $out.d -c $in -o $out", depfile="$out.d", deps="gcc")
        writer.rule("link", "$tool $in -ldl -o $out")
        for name, (source, command) in steps.items():
            writer.build(name, "compile", str(source), variables={"tool": ninja.escape(shlex.join(command))})
        linker = ninja.escape(shlex.join(link_command(cxx, nvcc)))
        writer.build(library, "link", list(steps), variables={"tool": linker})


class NinjaBuild(build_ext):
    def build_extension(self, ext: Extension) -> None:
        nvcc = find_nvcc()
        target = Path(self.get_ext_fullpath(ext.name))
        folder = Path(self.build_temp)
        folder.mkdir(parents=True, exist_ok=True)
        write_ninja_file(folder / "build.ninja", target.name, nvcc)

        jobs = ["-j", os.environ["MAX_JOBS"]] if os.environ.get("MAX_JOBS") else []
        program = shutil.which("ninja", path=ninja.BIN_DIR) or "ninja"
        if subprocess.run([program, *jobs], cwd=folder).returncode != 0:
            hint = " To build without the CUDA kernels, set STEERX_CUDA=0." if nvcc else ""
            raise CompileError(f"steerx needs GCC or Clang with C++17; the errors are above.{hint}")
        target.parent.mkdir(parents=True, exist_ok=True)
        target.unlink(missing_ok=True)  # writing into a loaded library would crash its process
        shutil.copy(folder / target.name, target)


setup(ext_modules=[Extension("steerx._C", sources=[])], cmdclass={"build_ext": NinjaBuild})
