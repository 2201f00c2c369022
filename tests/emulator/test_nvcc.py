"""nvcc compiles every kernel without warnings, and keeps its variables in registers."""

import re
import shutil
import subprocess

import pytest

from tests.emulator.build import CSRC

pytestmark = pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")

LOCAL_MEMORY = re.compile(
    r"Function properties for (\S+)\s+"
    r"(\d+) bytes stack frame, (\d+) bytes spill stores, (\d+) bytes spill loads"
)


def local_bytes_by_kernel(source, architecture, folder):
    flags = ["-std=c++17", "-O3", f"-arch={architecture}", "-cubin", "-Xptxas=-v", "-Werror=all-warnings"]
    result = subprocess.run(
        ["nvcc", *flags, source, "-o", folder / "out.cubin"], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    return {name: sum(map(int, sizes)) for name, *sizes in LOCAL_MEMORY.findall(result.stderr)}


@pytest.mark.parametrize("architecture", ["sm_80", "sm_90"])
@pytest.mark.parametrize("source", sorted(CSRC.glob("cuda/*.cu")), ids=lambda source: source.name)
def test_no_kernel_uses_local_memory(source, architecture, tmp_path):
    local_bytes = local_bytes_by_kernel(source, architecture, tmp_path)
    assert set(local_bytes.values()) == {0}, local_bytes


def test_local_memory_is_noticed(tmp_path):
    source = tmp_path / "indexed.cu"
    source.write_text("""
        extern "C" __global__ void indexed(int* data) {
          int local[64];
          for (int i = 0; i < 64; ++i) local[data[i]] = i;
          data[0] = local[data[64]];
        }
    """)
    assert local_bytes_by_kernel(source, "sm_90", tmp_path)["indexed"] > 0
