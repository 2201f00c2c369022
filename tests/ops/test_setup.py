"""setup.py on machines that lack something. Shell scripts stand in for the compilers, and log their calls."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the CUDA kernels are built on Linux")

ROOT = Path(__file__).parents[2]
COMPILER = """#!/bin/sh
case "$1" in
  --version) echo "Cuda compilation tools, release {release}, V0"; exit ;;
  --list-gpu-code) echo {known}; exit ;;
esac
{failure}
while [ $# -gt 0 ]; do
  [ "$1" = -o ] && echo "$0 $calls $(cat $inputs < /dev/null)" > "$2"
  case "$1" in *.o) inputs="$inputs $1" ;; *) calls="$calls $1" ;; esac
  shift
done
true
"""


def compiler(path, release="13.2", known="sm_75 sm_80 sm_86 sm_90 sm_100 sm_120", fails=False):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(COMPILER.format(release=release, known=known, failure="exit 1" if fails else ""))
    path.chmod(0o755)


@pytest.fixture
def build(tmp_path):
    """Gives the commands that went into the extension, or None if none was built."""
    shutil.copytree(ROOT / "csrc", tmp_path / "csrc")
    # This machine's own toolkit is out of sight.
    (tmp_path / "setup.py").write_text((ROOT / "setup.py").read_text().replace("/usr/local/cuda", "/none"))
    compiler(tmp_path / "bin" / "c++")
    (tmp_path / "bin" / "cat").symlink_to(shutil.which("cat"))

    def run(before="", **variables):
        environment = {"PATH": str(tmp_path / "bin"), "PYTHONPATH": str(tmp_path / "wheels"), **variables}
        program = (
            f"import ctypes, runpy, sys, ninja, pybind11, setuptools\n{before}\nrunpy.run_path('setup.py')"
        )
        command = [sys.executable, "-c", program, "build_ext", "--build-lib", "out"]
        subprocess.run(command, cwd=tmp_path, env=environment, check=True, capture_output=True)
        return next((path.read_text() for path in tmp_path.glob("out/steerx/_C.*")), None)

    return run


WHEEL = "wheels/nvidia/cu13/bin/nvcc"


def test_the_wheels_compiler_builds_for_every_gpu(build, tmp_path):
    compiler(tmp_path / WHEEL)
    compiler(tmp_path / "bin" / "nvcc", "12.4")
    compiler(tmp_path / "other++")
    commands = build(CXX=f"{tmp_path}/other++ -m64")
    assert f"{tmp_path / WHEEL} " in commands and f"{tmp_path}/bin/nvcc" not in commands
    assert "code=[sm_75,sm_80,sm_90,sm_100,sm_120,compute_75]" in commands
    assert f"-ccbin={tmp_path}/other++" in commands


def test_a_toolkit_that_the_driver_runs_comes_first(build, tmp_path):
    compiler(tmp_path / WHEEL)
    compiler(tmp_path / "bin" / "nvcc", "12.4", known="sm_70 sm_75 sm_80 sm_90")
    driver = (
        "type('Driver', (), {'cuDriverGetVersion': lambda version: setattr(version._obj, 'value', 12040)})"
    )
    commands = build(f"ctypes.CDLL = lambda name: {driver}")
    assert "-DSTEERX_CUDA_TOOLKIT=12" in commands and "code=[sm_75,sm_80,sm_90,compute_75]" in commands


@pytest.mark.parametrize("toolkit", [{"release": "11.5"}, {"fails": True}], ids=str)
def test_an_unusable_toolkit_is_passed_over(build, tmp_path, toolkit):
    compiler(tmp_path / "home" / "bin" / "nvcc", **toolkit)
    commands = build(CUDA_HOME=str(tmp_path / "home"))
    assert "bindings.cpp" in commands and "nvcc" not in commands
    with pytest.raises(subprocess.CalledProcessError):
        build(CUDA_HOME=str(tmp_path / "home"), STEERX_CUDA="1")
    compiler(tmp_path / WHEEL)
    assert WHEEL in build(CUDA_HOME=str(tmp_path / "home"))


def test_without_a_compiler_nothing_is_built(build):
    assert build(CXX="no-such-compiler") is None


def test_on_windows_nothing_is_built(build):
    as_windows = """import os; del os.uname; sys.platform = "win32"
setuptools.setup = lambda **extension: sys.exit(len(extension))"""
    assert build(as_windows) is None
