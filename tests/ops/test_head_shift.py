import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from steerx.ops import NORMALIZATIONS, candidate_rule, head_shift
from tests.ops import selection, shifting
from tests.ops.cases import DTYPES, NAN, ROWS, dtypes, layouts, randn, score_rows, seeded, seeds


def a_head(batch, vocab, hidden=37, dtype=torch.float32, device="cpu", seed=0):
    """Queries, embeddings and three tables."""
    queries, embeddings = randn(batch, hidden, seed=seed + 1) / 6, randn(vocab, hidden, seed=seed + 2)
    return queries.to(device), embeddings.to(device, dtype), randn(3, vocab, seed=seed + 3).to(device)


def check(scores, head, heads=None, strengths=1.0, normalize="none", mask=True, **rule):
    original = scores.clone()
    result = head_shift(
        scores, *head, heads, strengths, normalize=normalize, mask_non_candidates=mask, **rule
    )
    assert (result.dtype, result.device, result.is_contiguous()) == (scores.dtype, scores.device, True)
    torch.testing.assert_close(scores, original, rtol=0, atol=0, equal_nan=True)

    rows, results, queries, embeddings, tables = (t.cpu().double().numpy() for t in (scores, result, *head))
    heads = [0] * len(rows) if heads is None else heads.tolist()
    strengths = torch.as_tensor(strengths).expand(len(rows)).tolist()
    info = torch.finfo(scores.dtype)
    for row, actual, query, index, strength in zip(rows, results, queries, heads, strengths, strict=True):
        if strength == 0 or not 0 <= index < len(tables):
            np.testing.assert_array_equal(actual, row)
            continue
        ids, least, most = selection.expected_row(row, candidate_rule(**rule))
        slots = [(i, row[i], tables[index, i] + embeddings[i] @ query) for i in ids[:most]]
        answers = (
            shifting.expected_row(row.tolist(), slots[:count], strength, normalize, False, mask, info.max)
            for count in range(least, most + 1)
        )
        assert any(np.allclose(actual, answer, info.eps + 1e-5, 1e-4, equal_nan=True) for answer in answers)


@pytest.mark.parametrize("normalize", NORMALIZATIONS)
def test_each_row_has_its_own_head_and_strength(device, normalize):
    heads = torch.tensor([2, 0, 1, -1, 3, 2**40], device=device)
    strengths = torch.tensor([3.0, 0.0, -1.5, 1.0, 1.0, 1.0], device=device)
    for dtype, embedding_dtype, mask in zip(
        DTYPES, DTYPES[1:] + DTYPES[:1], [True, False, True], strict=True
    ):
        scores = score_rows("normal", 6, 1003, dtype).to(device)
        check(scores, a_head(6, 1003, 37, embedding_dtype, device), heads, strengths, normalize, mask)


@pytest.mark.parametrize(
    "rule",
    [
        {"top_k": 1},
        {"top_k": 300},
        {"top_k": 10**6, "max_candidates": 7},
        {"top_p": 0.6},
        {"top_k": 50, "top_p": 0.9},
        {"top_k": 50, "top_p": 0.9, "max_candidates": 5},
    ],
    ids=str,
)
def test_rules(device, rule):
    scores = score_rows("normal", 2, 9001).to(device)
    check(scores, a_head(2, 9001, 8, device=device), None, 2.0, "center", **rule)


@settings(seeded, max_examples=15)
@given(
    st.sampled_from(sorted(ROWS)),
    st.integers(1, 3),
    st.integers(1, 400),
    st.integers(0, 70),
    st.integers(1, 25),
    dtypes,
    st.sampled_from(NORMALIZATIONS),
    seeds,
)
def test_random_cases(device, kind, batch, vocab, hidden, k, dtype, normalize, seed):
    scores = score_rows(kind, batch, vocab, dtype, seed).to(device)
    head = a_head(batch, vocab, hidden, dtype, device, seed)
    check(scores, head, None, 2.0, normalize, seed % 2 == 0, top_k=k)


def test_a_strength_of_zero_changes_nothing(device):
    scores = score_rows("special", 2, 300).to(device)
    check(scores, [NAN * tensor for tensor in a_head(2, 300, device=device)], strengths=0)


def test_a_nan_value_bans_its_candidate(device):
    scores, head = score_rows("normal", 1, 300).to(device), a_head(1, 300, device=device)
    head[2][0, scores.argmax()] = NAN
    check(scores, head, normalize="softmax", mask=False)


def test_layouts_and_dtypes(device):
    scores, head = score_rows("normal", 2, 131).to(device), a_head(2, 131, 19, torch.bfloat16, device)
    for view, *views in zip(layouts(scores), *map(layouts, head), strict=True):
        check(view, views, torch.tensor([1, 2], dtype=torch.int32, device=device))
    check(scores, [head[0].double(), head[1], head[2].half()], None, torch.tensor(2.0, device=device))


@pytest.mark.parametrize(("batch", "vocab"), [(0, 5), (2, 0)])
def test_nothing_to_shift(device, batch, vocab):
    scores = torch.zeros(batch, vocab, device=device)
    assert head_shift(scores, *a_head(batch, vocab, device=device)).shape == (batch, vocab)


@pytest.mark.parametrize("batch", [1, 3])
def test_long_embeddings_on_two_threads(device, two_threads, batch):
    scores = score_rows("normal", batch, 200).to(device)
    queries, *rest = a_head(batch, 200, 2051, torch.bfloat16, device)
    check(scores, [queries / 8, *rest], top_k=30)


def test_embeddings_are_not_copied():
    queries, embeddings, tables = a_head(1, 5000, 256, torch.bfloat16)
    arguments = randn(1, 4999), queries[:, :255], embeddings[:4999, :255], tables[:1, :4999]
    with torch.profiler.profile(profile_memory=True) as profile:
        head_shift(*arguments)
    assert 0 < max(event.cpu_memory_usage for event in profile.events()) < embeddings.nbytes / 10
