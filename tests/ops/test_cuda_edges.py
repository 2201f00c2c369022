"""Inputs that sit on the edges of the CUDA kernels' own tiling, on the emulator and on a GPU."""

import pytest
import torch

from steerx import ops
from steerx.ops import backends
from tests.ops.cases import DTYPES, INF, NAN, offset_view, randn, score_rows
from tests.ops.selection import check

SLICE = 8192  # few::kSlice; the other kernels' slices divide it
THREADS = 512

pytestmark = pytest.mark.parametrize(
    "device", ["emulator", pytest.param("cuda", marks=pytest.mark.cuda)], indirect=True
)


def assert_matches_pytorch(op, device, *tensors):
    actual = op(*(tensor.to(device) for tensor in tensors))
    with backends.use_on_cpu(backends.PYTORCH):
        expected = op(*(tensor.cpu() for tensor in tensors))
    torch.testing.assert_close(actual, expected, check_device=False)


def steer(scores, values, **settings):
    return ops.shift_logits(scores, ops.select_candidates(scores, values.shape[1]), values, **settings)


@pytest.mark.parametrize("dtype", DTYPES[:2])
@pytest.mark.parametrize("vocab", [SLICE - 7, SLICE - 1, SLICE, SLICE + 1])
def test_ends_of_slices_at_every_alignment(device, dtype, vocab):
    scores = randn(8, vocab).to(dtype)
    for edge in (0, SLICE // 2, vocab):
        scores[:, max(edge - 9, 0) : edge + 9] += 10
    scores = offset_view(scores.to(device))
    check(scores, top_k=40)
    check(scores, top_p=0.99)
    for mask in (True, False):
        assert_matches_pytorch(
            lambda s, v, mask=mask: steer(s, v, mask_non_candidates=mask), device, scores, randn(8, 40)
        )


@pytest.mark.parametrize("dtype", DTYPES[:2])
def test_the_most_keys_that_can_pass_the_filter(device, dtype):
    # 288 threads tie for the lead with all their 16 scores, and the rest are far behind.
    thread = torch.arange(2 * SLICE) // (16 // dtype.itemsize) % THREADS
    scores = torch.where(thread < 288, 1e3, -1.0)[None].to(device, dtype)
    for k in (255, 256):
        check(scores, top_k=k)


@pytest.mark.parametrize("k", [1, 256])
def test_scores_that_differ_only_in_their_last_bits(device, k):
    bits = torch.randint(600, (2, 3 * SLICE), generator=torch.Generator().manual_seed(k), dtype=torch.int32)
    one = torch.tensor(1.0).view(torch.int32)
    scores = (one + bits).view(torch.float32) * torch.tensor([[1.0], [-1.0]])
    check(scores.to(device), top_k=k)


@pytest.mark.parametrize("k", [20, 256, 257])
def test_every_number_of_candidates_around_k(device, k):
    counts = torch.tensor([0, 1, k - 1, k, k + 1, k + 32, k + 33])
    scores = randn(len(counts), SLICE + 100)
    keep = randn(*scores.shape, seed=1).argsort() < counts[:, None]
    check(scores.masked_fill(~keep, -INF).to(device), top_k=k)


@pytest.mark.parametrize("kind", ["normal", "flat", "descending", "special"])
def test_the_largest_vocabulary(device, kind):
    scores = score_rows(kind, 1, 262_208, torch.bfloat16).to(device)
    check(scores, top_k=256)
    check(scores, top_p=0.05, max_candidates=256)


@pytest.mark.parametrize("kind", ["normal", "few_values", "nans", "banned"])
def test_an_uncapped_nucleus_over_many_slices(device, kind):
    check(score_rows(kind, 2, 20_011).to(device), top_p=0.95, max_candidates=None)


@pytest.mark.parametrize("normalize", ["minmax", "softmax", "center"])
def test_more_candidates_than_threads(device, normalize):
    values = randn(2, 700, seed=1).index_fill(1, torch.tensor([3, 699]), NAN)
    assert_matches_pytorch(lambda s, v: steer(s, v, normalize=normalize), device, randn(2, 9001), values)


@pytest.mark.parametrize("probes", [4, 5, 9])
def test_groups_of_probes(device, probes):
    inputs = randn(2, 3, 2049).bfloat16(), randn(probes, 2049) / 50, randn(probes), torch.tensor([2, 0])
    assert_matches_pytorch(ops.candidate_margins, device, *inputs)


def test_rows_beyond_32_bit_offsets(device, tmp_path):
    rows, stride = 5, 2**30 + 1
    size = (rows - 1) * stride + 100
    if device.type == "cpu":  # A sparse file takes room only where it is written.
        memory = torch.from_file(str(tmp_path / "sparse"), shared=True, size=size, dtype=torch.bfloat16)
        (tmp_path / "sparse").unlink()
    elif torch.cuda.mem_get_info()[0] > 3 * size:
        memory = torch.empty(size, dtype=torch.bfloat16, device=device)
    else:
        pytest.skip("needs 13 GB of free GPU memory")
    scores = memory.as_strided((rows, 100), (stride, 1)).copy_(randn(rows, 100))
    check(scores, top_k=5)
    assert_matches_pytorch(
        lambda s, v: steer(s, v, mask_non_candidates=False), device, scores, randn(rows, 5)
    )
