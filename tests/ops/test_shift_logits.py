import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from steerx.ops import NORMALIZATIONS, Candidates, normalize_values, shift_logits
from tests.ops.cases import (
    DTYPES,
    INF,
    NAN,
    ROWS,
    dtypes,
    layouts,
    randn,
    score_rows,
    seeded,
    seeds,
    sprinkle,
)
from tests.ops.shifting import expected_row, normalized


def check(scores, candidates, values, beta=1.0, mode="none", invert=False, mask=True):
    original = scores.clone()
    result = shift_logits(scores, candidates, values, beta, mode, invert, mask)
    info = torch.finfo(scores.dtype)
    betas = torch.as_tensor(beta).expand(len(scores)).tolist()
    expected = torch.empty(scores.shape, dtype=torch.float64)
    for b, count in enumerate(candidates.counts.tolist()):
        columns = (candidates.ids[b].tolist(), candidates.scores[b].tolist(), values[b].tolist())
        slots = list(zip(*columns, strict=True))[: max(count, 0)]
        row = expected_row(scores[b].tolist(), slots, betas[b], mode, invert, mask, info.max)
        expected[b] = torch.tensor(row, dtype=torch.float64)
    assert (result.dtype, result.device, result.is_contiguous()) == (scores.dtype, scores.device, True)
    torch.testing.assert_close(
        result.cpu().double(), expected, rtol=info.eps + 1e-5, atol=3e-5, equal_nan=True
    )
    torch.testing.assert_close(scores, original, rtol=0, atol=0, equal_nan=True)


def some_candidates(scores, k, counts, seed=0):
    """Distinct tokens in no order, with real ids also in the slots past the counts."""
    ids = randn(*scores.shape, seed=seed + 2).argsort()[:, :k].to(scores.device)
    counts = torch.tensor(counts, dtype=torch.int32, device=scores.device)
    return Candidates(ids, scores.gather(1, ids).float(), counts)


@pytest.mark.parametrize("mode", NORMALIZATIONS)
def test_modes(device, mode):
    for dtype, invert, mask in zip(DTYPES, [False, True, False], [True, False, False], strict=True):
        scores = score_rows("normal", 4, 1003, dtype).to(device)
        candidates = some_candidates(scores, 20, [20, 7, 1, 0])
        values = randn(4, 20, seed=1).to(device, dtype)
        check(scores, candidates, values, 2.5, mode, invert, mask)
        check(
            scores, candidates, values, torch.tensor([1.0, -3.0, 0.0, 2.0], device=device), mode, True, True
        )


@pytest.mark.parametrize(("batch", "vocab", "k"), [(1, 50257, 64), (3, 17001, 300), (1, 3000, 3000)])
def test_large(device, two_threads, batch, vocab, k):
    scores = score_rows("normal", batch, vocab).to(device)
    candidates = some_candidates(scores, k, [k] * batch)
    check(scores, candidates, randn(batch, k).to(device), 3.0, "softmax", mask=False)
    check(scores, candidates, randn(batch, k).to(device), 3.0, "center", mask=True)


@seeded
@given(
    kind=st.sampled_from(list(ROWS)),
    vocab=st.integers(1, 40) | st.integers(1, 3000),
    k=st.integers(0, 70),
    counts=st.lists(st.integers(-1, 80), min_size=1, max_size=3),
    dtype=dtypes,
    beta=st.sampled_from([0.0, 1.0, -2.0, 10.0]),
    mode=st.sampled_from(NORMALIZATIONS),
    flags=st.tuples(st.booleans(), st.booleans()),
    seed=seeds,
)
def test_generated(device, kind, vocab, k, counts, dtype, beta, mode, flags, seed):
    scores = score_rows(kind, len(counts), vocab, dtype, seed).to(device)
    ids, top_scores, counts = some_candidates(scores, k, counts, seed)
    ids = sprinkle(ids.cpu(), [-1, vocab, 2**32, -(2**63), 2**63 - 1], seed).to(device)
    # Centring subtracts values from their mean, which infinite ones would swamp in float32.
    specials = [NAN] if mode == "center" else [NAN, INF, -INF]
    values = sprinkle(randn(*ids.shape, seed=seed + 3), specials, seed + 4).to(device)
    check(scores, Candidates(ids, top_scores, counts), values, beta, mode, *flags)


@pytest.mark.parametrize("mode", NORMALIZATIONS)
def test_never_makes_nan_or_infinity(device, mode):
    betas = torch.tensor([0.0, 3e38, -3e38, INF, -INF, NAN], device=device)
    values = torch.tensor([INF, -INF, 0.0, 1.0, 3e38, -3e38], device=device).expand(6, -1)
    for dtype in DTYPES:
        scores = torch.tensor([INF, -INF, 0.0, 6e4, -6e4, 1.0], device=device, dtype=dtype).expand(6, -1)
        result = shift_logits(scores, some_candidates(scores, 6, [6] * 6), values, betas, mode)
        assert torch.equal(result[:, :2], scores[:, :2])
        assert result[:, 2:].isfinite().all()
        assert torch.equal(result[[0, 5]], scores[:2])


@pytest.mark.parametrize("dtype", DTYPES[1:])
def test_rounds_as_torch_does(device, dtype):
    steps = torch.arange(1.0, 33.0) * torch.finfo(dtype).eps / 4  # ties and near ties
    values = torch.cat([1 + steps, -steps * 2**-14, randn(64) * 1e-5, randn(64) * 1e4]).to(device)[None]
    scores = torch.zeros_like(values, dtype=dtype)
    candidates = some_candidates(scores, 192, [192])
    assert torch.equal(shift_logits(scores, candidates, values).gather(1, candidates.ids), values.to(dtype))


def test_repeated_id_gets_one_of_its_values(device):
    scores = torch.zeros(1, 3, device=device)
    candidates = Candidates(
        torch.ones(1, 5, device=device).long(), scores.new_zeros(1, 5), torch.tensor([5]).to(device)
    )
    result = shift_logits(scores, candidates, torch.arange(1.0, 6.0, device=device)[None])
    assert result[0].tolist() in [[-INF, value, -INF] for value in range(1, 6)]


def test_layouts_and_dtypes(device):
    scores = score_rows("normal", 3, 531, torch.bfloat16).to(device)
    candidates = some_candidates(scores, 8, [8, 3, 5])
    values = randn(3, 8).to(device)
    for views in zip(*map(layouts, [scores, *candidates, values, randn(3).to(device)]), strict=True):
        check(views[0], Candidates(*views[1:4]), views[4], views[5], "center", mask=False)
    other = Candidates(candidates.ids.int(), candidates.scores.double(), candidates.counts.long())
    check(scores[:1].expand(3, -1), other, values.double(), torch.tensor(2.0, device=device), "center")


@pytest.mark.parametrize(("batch", "vocab", "k"), [(0, 5, 2), (2, 0, 0), (2, 5, 0)])
def test_empty(device, batch, vocab, k):
    scores = randn(batch, vocab).to(device)
    check(scores, some_candidates(scores, k, [k] * batch), scores[:, :k], mode="softmax")


@pytest.mark.parametrize("mode", NORMALIZATIONS)
def test_normalize_values(mode):
    candidates = some_candidates(randn(1, 9), 5, [4])
    result = normalize_values(candidates, torch.tensor([[0.3, NAN, -2.0, 4.0, NAN]]), mode, invert=True)
    first, *rest = (
        1 - n for n in normalized([0.3, -2.0, 4.0], candidates.scores[0, [0, 2, 3]].tolist(), mode)
    )
    torch.testing.assert_close(result, torch.tensor([[first, NAN, *rest, 0.0]]), equal_nan=True)
