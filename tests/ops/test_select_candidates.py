import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import TopKLogitsWarper, TopPLogitsWarper

from steerx.ops import CandidateRule, candidate_rule, select_candidates
from tests.ops.cases import DTYPES, INF, NAN, ROWS, dtypes, layouts, randn, score_rows, seeded, seeds
from tests.ops.selection import check


@pytest.mark.parametrize("kind", ROWS)
def test_kinds_of_row(device, kind):
    for dtype, (vocab, k) in zip(DTYPES, [(20011, 20), (9001, 64), (4100, 8)], strict=True):
        scores = score_rows(kind, 2, vocab, dtype).to(device)
        check(scores, top_k=k)
        check(scores, top_p=0.6)


@pytest.mark.parametrize("kind", ["normal", "flat", "ascending", "mostly_banned"])
def test_real_vocabulary(device, two_threads, kind):
    scores = score_rows(kind, 1, 128256 + 3).to(device)
    check(scores, top_k=256)
    check(scores, top_p=0.3)


@pytest.mark.parametrize("k", [1, 127, 129, 257, 1025, 4999, 5000, 10**30])
def test_any_k(device, k):
    scores = torch.cat([score_rows(kind, 1, 5000) for kind in ("normal", "few_values", "nans")]).to(device)
    check(scores, top_k=k)
    check(scores, top_k=k, top_p=0.9)


@seeded
@given(
    kind=st.sampled_from(list(ROWS)),
    batch=st.integers(1, 3),
    vocab=st.integers(1, 70) | st.integers(1, 9000),
    dtype=dtypes,
    seed=seeds,
    top_k=st.none() | st.integers(1, 12) | st.integers(1, 400),
    top_p=st.none() | st.floats(1e-6, 1.0),
    cap=st.none() | st.integers(1, 300),
)
def test_generated(device, kind, batch, vocab, dtype, seed, top_k, top_p, cap):
    check(
        score_rows(kind, batch, vocab, dtype, seed).to(device), top_k=top_k, top_p=top_p, max_candidates=cap
    )


def test_best_token_at_every_edge(device):
    vocab = 2085
    spots = [0, 1, 15, 16, 31, 32, 63, 64, 1023, 1024, 2047, 2048, 2079, 2080, vocab - 1]
    scores = torch.zeros(len(spots), vocab)
    scores[range(len(spots)), spots] = 1.0
    for dtype in DTYPES:
        assert select_candidates(scores.to(device, dtype), top_k=1).ids.flatten().tolist() == spots


def test_stated_rules(device):
    scores = torch.tensor([[-0.0, NAN, 0.0, -INF, -1.0], [1.0, INF, 9.0, INF, INF], [-INF, NAN] + [-INF] * 3])
    scores = scores.to(device)
    assert select_candidates(scores, 4).ids.tolist() == [[0, 2, 4, -1], [1, 3, 4, 2], [-1] * 4]
    assert select_candidates(scores, top_p=0.6).counts.tolist() == [2, 2, 0]
    assert select_candidates(scores, top_p=0.999).counts.tolist() == [3, 3, 0]
    assert select_candidates(scores, top_p=1.0).counts.tolist() == [3, 5, 0]
    assert select_candidates(scores, top_p=1e-300).counts.tolist() == [1, 1, 0]


def test_mass_that_reaches_p_exactly_is_enough(device):
    assert select_candidates(torch.zeros(1, 8, device=device), top_p=0.5).ids[0, :5].tolist() == [
        0,
        1,
        2,
        3,
        -1,
    ]


@pytest.mark.parametrize(("top_k", "top_p"), [(7, None), (None, 0.8), (30, 0.7)])
def test_matches_transformers(device, top_k, top_p):
    scores = warped = 3 * randn(4, 1000)
    if top_k:
        warped = TopKLogitsWarper(top_k)(None, warped)
    if top_p:
        warped = TopPLogitsWarper(top_p)(None, warped)
    ids, _, counts = select_candidates(scores.to(device), top_k, top_p, max_candidates=None)
    for row in range(4):
        assert sorted(ids[row, : counts[row]].tolist()) == warped[row].isfinite().nonzero().flatten().tolist()


@pytest.mark.parametrize("dtype", DTYPES[1:])
def test_every_half_value_keeps_its_order(device, dtype):
    every = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)
    check(every.view(-1, 256).t().contiguous()[::3].to(device), top_k=256)


@pytest.mark.parametrize("dtype", DTYPES)
def test_layouts(device, dtype):
    scores = score_rows("normal", 3, 2051, dtype).to(device)
    for view in [*layouts(scores), scores[:1].expand(3, -1)]:
        check(view, top_k=9)
        check(view, top_p=0.5)


@pytest.mark.parametrize("shape", [(0, 9), (3, 0), (0, 0)])
def test_empty(device, shape):
    check(torch.zeros(shape, device=device), top_k=4)
    check(torch.zeros(shape, device=device), top_p=0.5)


@pytest.mark.parametrize(
    ("settings", "rule"),
    [
        ({}, (20, None, None)),
        ({"top_k": 100}, (100, None, None)),
        ({"top_k": np.int64(3), "top_p": np.float32(0.5)}, (3, 0.5, None)),
        ({"top_p": 0.9}, (None, 0.9, 64)),
        ({"top_k": None}, (None, None, 64)),
        ({"top_k": None, "max_candidates": None}, (None, None, None)),
        ({"max_candidates": 5}, (20, None, 5)),
    ],
)
def test_defaults(settings, rule):
    assert candidate_rule(**settings) == CandidateRule(*rule)
    check(randn(2, 300), **settings)
