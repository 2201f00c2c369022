"""The oracle of shift_logits."""

import math

from tests.ops.cases import INF


def softmax(xs):
    top = max(xs)
    weights = [1.0 if x == top else math.exp(x - top) for x in xs]
    total = sum(weights)
    return [weight / total for weight in weights]


def normalized(values, top_scores, mode):
    values = [min(max(v, -1e30), 1e30) for v in values]
    low, high = min(values), max(values)
    if mode == "minmax":
        return [(v - low) / (high - low) if high - low > 1e-8 else 0.5 for v in values]
    if mode == "softmax":
        return softmax(values)
    if mode == "clamp":
        return [min(max(v, 0.0), 1.0) for v in values]
    weighed = [(s, v) for s, v in zip(top_scores, values, strict=True) if s > -INF]
    if mode == "center" and weighed:
        mean = sum(p * v for p, (_, v) in zip(softmax([s for s, _ in weighed]), weighed, strict=True))
        return [v - mean for v in values]
    return values


def expected_row(row, slots, beta, mode, invert, mask, limit):
    used = [slot for slot in slots if 0 <= slot[0] < len(row)]
    out = [-INF] * len(row) if mask and used else list(row)
    for token, _, _ in used:
        out[token] = -INF
    if live := [slot for slot in used if not math.isnan(slot[2])]:
        tokens, top_scores, values = zip(*live, strict=True)
        for token, n in zip(tokens, normalized(values, top_scores, mode), strict=True):
            moved = row[token] + beta * (1 - n if invert else n)
            out[token] = min(max(moved, -limit), limit) if math.isfinite(row[token]) else row[token]
    return out
