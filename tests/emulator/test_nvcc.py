"""nvcc compiles every kernel without warnings, and keeps its variables in registers."""

import re
import shutil
import subprocess
from collections import Counter

import pytest

from tests.emulator.build import CSRC

pytestmark = pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")

LOCAL_MEMORY = re.compile(
    r"Function properties for (\S+)\s+"
    r"(\d+) bytes stack frame, (\d+) bytes spill stores, (\d+) bytes spill loads"
)


def local_bytes_by_kernel(source, architectures, folder):
    """Compiled as setup.py does, from one PTX."""
    targets = f"-gencode=arch=compute_75,code=[{architectures}]"
    flags = ["-std=c++17", "-O3", targets, "-fatbin", "-Xptxas=-v", "-Werror=all-warnings"]
    result = subprocess.run(
        ["nvcc", *flags, source, "-o", folder / "out.fatbin"], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    local_bytes = Counter()
    for name, *sizes in LOCAL_MEMORY.findall(result.stderr):
        local_bytes[name] += sum(map(int, sizes))
    return local_bytes


@pytest.mark.parametrize("source", sorted(CSRC.glob("cuda/*.cu")), ids=lambda source: source.name)
def test_no_kernel_uses_local_memory(source, tmp_path):
    local_bytes = local_bytes_by_kernel(source, "sm_75,sm_80,sm_90,sm_100,sm_120", tmp_path)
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
