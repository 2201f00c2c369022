"""The emulator catches faults that are planted in the real kernels."""

import pytest
import torch

from steerx import ops
from steerx.ops import backends
from tests.emulator.backend import emulator, emulator_with_edit

SCORES = torch.randn(2, 9001, generator=torch.Generator().manual_seed(0))


def run_ops(backend):
    with backends.use_on_cpu(backend):
        candidates = ops.select_candidates(SCORES, top_p=0.9, max_candidates=50)
        values = ops.candidate_margins(SCORES[:, :5000].reshape(2, 50, 100), SCORES[0, :100])
        return ops.shift_logits(SCORES, candidates, values, mask_non_candidates=False)


FAULTS = {
    "missing barrier": (
        ("select_candidates.cu", "select_few.cuh", "floor, shared);\n  __syncthreads();", "floor, shared);"),
        "race on shared memory",
    ),
    "barrier that some threads skip": (
        ("shift_logits.cu", "shift_logits.cu", "__syncthreads();", "if (threadIdx.x < 100) __syncthreads();"),
        "divergent barrier: some threads never arrive",
    ),
    "two barriers for one": (
        (
            "shift_logits.cu",
            "shift_logits.cu",
            "__syncthreads();",
            "if (threadIdx.x) __syncthreads();\nelse __syncthreads();",
        ),
        "divergent barrier: threads wait at different lines",
    ),
    "shuffle that a lane skips": (
        (
            "candidate_margins.cu",
            "reduce.cuh",
            "  value = warp_reduce(",
            "  if (threadIdx.x) value = warp_reduce(",
        ),
        "divergent barrier",
    ),
    "counter that is never set": (
        ("select_candidates.cu", "select_few.cuh", "if (threadIdx.x == 0) shared.best_count = 0;", ""),
        "read of unwritten shared memory",
    ),
    "too little shared memory": (
        ("candidate_margins.cu", "candidate_margins.cu", "launch<MarginsShared>", "launch<float>"),
        "past the end of shared memory",
    ),
    "vector load on an unaligned row": (
        ("shift_logits.cu", "vector.cuh", "% sizeof(uint4) / sizeof(T)", "* 0"),
        "misaligned address",
    ),
    "too many threads": (
        ("candidate_margins.cu", "candidate_margins.cu", "kThreads = 256", "kThreads = 2048"),
        "invalid launch: the number of threads",
    ),
}


@pytest.mark.parametrize("seed", [1, 2, 3])
def test_the_kernels_pass_without_a_fault(seed):
    torch.testing.assert_close(run_ops(emulator(seed)), run_ops(backends.PYTORCH))


@pytest.mark.parametrize(("edit", "message"), FAULTS.values(), ids=FAULTS)
def test_a_planted_fault_fails_the_launch(tmp_path, edit, message):
    with pytest.raises(RuntimeError, match=message):
        run_ops(emulator_with_edit(tmp_path, *edit))


def test_a_missing_barrier_between_global_writes_spoils_the_result(tmp_path):
    faulty = emulator_with_edit(tmp_path, "shift_logits.cu", "shift_logits.cu", "__syncthreads();", "")
    assert not torch.allclose(run_ops(faulty), run_ops(emulator()))


def test_a_workspace_that_is_too_small_is_noticed(tmp_path):
    faulty = emulator_with_edit(
        tmp_path, "head_shift.cu", "head_shift.cu", "2 * sizeof(int32_t)", "sizeof(int32_t)"
    )
    with backends.use_on_cpu(faulty), pytest.raises(AssertionError, match="past the end of the workspace"):
        ops.head_shift(SCORES, SCORES[:, :2], SCORES.T, SCORES)


def test_a_read_of_unwritten_workspace_spoils_the_result(tmp_path):
    faulty = emulator_with_edit(
        tmp_path, "select_candidates.cu", "select_few.cuh", "write_warp_mass(scores, lists)", "{}"
    )
    assert not torch.allclose(run_ops(faulty), run_ops(emulator()))
