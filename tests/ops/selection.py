"""The oracle of select_candidates."""

import numpy as np
import torch

from steerx.ops import candidate_rule, select_candidates
from tests.ops.cases import INF

ROUNDING = 2e-5  # of a float32 sum of masses, relative to the total


def expected_row(row, rule):
    """The ranked ids, and the least and most of them that a right answer keeps."""
    ids = np.flatnonzero(row > -INF)
    ids = ids[np.argsort(-row[ids], kind="stable")][: rule.top_k]
    least = most = len(ids)
    if rule.top_p is not None and rule.top_p < 1 and len(ids):
        ranked = row[ids]
        mass = (ranked == INF) * 1.0 if ranked[0] == INF else np.exp(ranked - ranked[0])
        reached = np.cumsum(mass) / mass.sum()
        least, most = (min(len(ids), 1 + (reached < rule.top_p + e).sum()) for e in (-ROUNDING, ROUNDING))
    cap = rule.max_candidates or len(ids)
    return ids, min(least, cap), min(most, cap)


def check(scores, **settings):
    rule = candidate_rule(**settings)
    result = select_candidates(scores, **settings)
    batch, vocab = scores.shape
    width = min(vocab, rule.top_k or vocab, rule.max_candidates or vocab)
    assert [(t.shape, t.dtype, t.device) for t in result] == [
        ((batch, width), torch.int64, scores.device),
        ((batch, width), torch.float32, scores.device),
        ((batch,), torch.int32, scores.device),
    ]
    rows = zip(scores.cpu().double().numpy(), *(t.cpu().numpy() for t in result), strict=True)
    for row, ids, top_scores, count in rows:
        ranked, least, most = expected_row(row, rule)
        assert least <= count <= most
        assert ids.tolist() == ranked[:count].tolist() + [-1] * (width - count)
        assert top_scores.tolist() == row[ranked[:count]].tolist() + [-INF] * (width - count)
