"""The fused ops beside plain PyTorch: `pytest benchmarks/test_ops.py --benchmark-quiet`.

Each case checks that both sides agree, then times each. A table of medians and ratios ends the run. With a
GPU the cases also run as "cuda" (eager calls, host time included) and "graph" (replays of a CUDA graph).
"""

import functools
import math
import time
from collections import defaultdict
from dataclasses import dataclass, replace

import pytest
import torch

from steerx import ops

BETA, BIAS, TOP_P = 10.0, 0.5, 0.9
ROUNDS, ROUND_SECONDS = 11, 0.004
PLACES = ["cpu"]
if torch.cuda.is_available():
    PLACES += [pytest.param(place, marks=pytest.mark.cuda) for place in ("cuda", "graph")]


@dataclass(frozen=True)
class Shape:
    batch: int = 1
    vocab: int = 128256
    k: int = 20
    dtype: str = "float32"
    rows: str = "normal"
    hidden: int = 2048
    probes: int = 1

    def __str__(self):
        changed = [f"{name}={value}" for name, value in vars(self).items() if value != getattr(Shape, name)]
        return ",".join(changed) or "default"


SIZES = [
    Shape(batch, vocab, k)
    for batch in (1, 8, 64)
    for vocab, k in [(32000, 8), (32000, 256), (128256, 20), (128256, 64), (262144, 8), (262144, 256)]
]
HALVES = [Shape(batch, k=64, dtype=dtype) for dtype in ("bfloat16", "float16") for batch in (1, 8)]
ROWS = [Shape(k=k, rows=rows) for rows in ("flat", "ascending", "descending", "banned") for k in (8, 64, 256)]
EXTREMES = [
    Shape(1, 64, 8),
    Shape(1, 1000, 20),
    Shape(64, 256, 256),
    Shape(1, 32000, 4096),
    Shape(1, 32000, 32000),
]
STATES = [
    Shape(batch, k=k, hidden=hidden)
    for batch, k in [(1, 8), (1, 64), (8, 20), (64, 256)]
    for hidden in (768, 4096)
]
PROBES = [Shape(batch, probes=probes) for batch in (1, 8) for probes in (4, 64)]


@functools.lru_cache(maxsize=1)
def inputs(shape, device):
    """Scores [B, V], and a weight [H] or [P, H]."""
    torch.manual_seed(0)
    scores = 3 * torch.randn(shape.batch, shape.vocab, device=device)
    if shape.rows == "flat":
        scores.zero_()
    elif shape.rows == "banned":
        scores[torch.rand_like(scores) > 0.001] = -math.inf
    elif shape.rows != "normal":
        scores = scores.sort(descending=shape.rows == "descending").values
    weight = torch.randn(shape.probes, shape.hidden, device=device).squeeze(0) / math.sqrt(shape.hidden)
    return scores.to(getattr(torch, shape.dtype)), weight


def states_for(shape, scores):
    return torch.randn(shape.batch, shape.k, shape.hidden, dtype=scores.dtype, device=scores.device)


@functools.lru_cache(maxsize=1)
def embeddings_for(vocab, hidden, dtype, device):
    return torch.randn(1009, hidden, dtype=dtype, device=device).repeat(vocab // 1009 + 1, 1)[:vocab]


def torch_margins(states, weight):
    return states @ weight + BIAS


def torch_shift(scores, ids, top_scores, values):
    shifted = top_scores + BETA * values.softmax(1, dtype=torch.float32)
    return torch.full_like(scores, -math.inf).scatter_(1, ids, shifted.to(scores.dtype))


def torch_top_p(scores, cap):
    ranked, ids = scores.sort(descending=True)
    mass = ranked.softmax(1, dtype=torch.float32)[:, :cap]
    return ids[:, :cap], (mass.cumsum(1) - mass < TOP_P).sum(1)


def assert_close(ours, theirs, dtype):
    tolerance = 1e-4 if dtype == torch.float32 else 0.05
    torch.testing.assert_close(ours.float(), theirs.float(), rtol=tolerance, atol=tolerance)


# Each of these checks a case, and returns its sides: steerx, torch and, for a whole step, a copy.


def select_candidates(shape, scores, weight):
    sides = (lambda: ops.select_candidates(scores, shape.k), lambda: scores.topk(shape.k))
    assert torch.equal(sides[0]().scores, sides[1]().values.float())
    return sides


def select_candidates_top_p(shape, scores, weight):
    sides = (
        lambda: ops.select_candidates(scores, top_p=TOP_P, max_candidates=shape.k),
        lambda: torch_top_p(scores, shape.k),
    )
    ours, (ids, counts) = sides[0](), sides[1]()
    assert (ours.counts - counts).abs().max() <= 1  # a cut within rounding of p may go either way
    assert torch.equal(ours.scores, scores.gather(1, ids).float().masked_fill(ours.ids < 0, -math.inf))
    return sides


def candidate_margins(shape, scores, weight):
    states = states_for(shape, scores)
    their_weight = weight.to(states.dtype).t()
    sides = (lambda: ops.candidate_margins(states, weight, BIAS), lambda: torch_margins(states, their_weight))
    assert_close(sides[0](), sides[1](), scores.dtype)
    return sides


def shift_logits(shape, scores, weight):
    candidates = ops.select_candidates(scores, shape.k)
    values = torch.randn_like(candidates.scores)
    sides = (
        lambda: ops.shift_logits(scores, candidates, values, BETA, "softmax"),
        lambda: torch_shift(scores, candidates.ids, candidates.scores, values),
    )
    assert_close(sides[0](), sides[1](), scores.dtype)
    return sides


def step(shape, scores, weight):
    states = states_for(shape, scores)
    their_weight = weight.to(states.dtype)

    def ours():
        candidates = ops.select_candidates(scores, shape.k)
        values = ops.candidate_margins(states, weight, BIAS, candidates.counts)
        return ops.shift_logits(scores, candidates, values, BETA, "softmax")

    def theirs():
        top_scores, ids = scores.topk(shape.k)
        return torch_shift(scores, ids, top_scores, torch_margins(states, their_weight))

    # torch.topk breaks ties as it likes, so compare each side at its own ids.
    our_ids, their_ids = ops.select_candidates(scores, shape.k).ids, scores.topk(shape.k).indices
    assert_close(ours().gather(1, our_ids), theirs().gather(1, their_ids), scores.dtype)
    return ours, theirs, scores.clone


def head_shift(shape, scores, weight):
    embeddings = embeddings_for(shape.vocab, shape.hidden, scores.dtype, scores.device)
    queries, tables = weight.repeat(shape.batch, 1), torch.randn(4, shape.vocab, device=scores.device)
    heads = torch.arange(shape.batch, device=scores.device) % 4
    their_queries = queries.to(scores.dtype)[:, :, None]

    def ours():
        return ops.head_shift(scores, queries, embeddings, tables, heads, BETA, shape.k, normalize="softmax")

    def shifted(top_scores, ids):
        products = (torch.nn.functional.embedding(ids, embeddings) @ their_queries)[:, :, 0]
        return torch_shift(scores, ids, top_scores, tables[heads[:, None], ids] + products)

    candidates = ops.select_candidates(scores, shape.k)
    assert_close(ours(), shifted(candidates.scores, candidates.ids), scores.dtype)
    return ours, lambda: shifted(*scores.topk(shape.k)), scores.clone


CASES = [
    *((select_candidates, shape) for shape in SIZES + HALVES + ROWS + EXTREMES),
    *((select_candidates_top_p, shape) for shape in SIZES[:12] + HALVES[::2] + ROWS[1::3] + EXTREMES),
    *((candidate_margins, shape) for shape in STATES + PROBES + HALVES),
    *((shift_logits, shape) for shape in SIZES[::2] + HALVES + EXTREMES),
    *((step, shape) for shape in SIZES + HALVES),
    *((head_shift, replace(shape, hidden=768)) for shape in sorted(SIZES, key=lambda s: s.vocab) + HALVES),
]
SIDES = ["steerx", "torch", "copy"]
RUNS = [
    pytest.param(op, shape, side, id=f"{op.__name__}-{shape}-{side}")
    for op, shape in CASES
    for side in SIDES[: 3 if op in (step, head_shift) else 2]
]


def repeated(function, place):
    """A function that makes enough calls to fill a round and waits for them, and the number of calls."""
    wait = (lambda: None) if place == "cpu" else torch.cuda.synchronize

    def run(calls):
        for _ in range(calls):
            function()

    def seconds(calls):
        start = time.perf_counter()
        run(calls)
        wait()
        return time.perf_counter() - start

    calls = math.ceil(ROUND_SECONDS / min(seconds(1), seconds(1)))
    if place != "graph":
        return lambda: (run(calls), wait()), calls
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        run(calls)
    return lambda: (graph.replay(), wait()), calls


@pytest.fixture(scope="module")
def table(request):
    microseconds = defaultdict(dict)
    yield microseconds
    lines = [
        f"\n\n{ops.build_info()['in_use']}, {torch.get_num_threads()} threads; default: {vars(Shape())}",
        f"{'':6}{'op':24}{'shape':44}{'steerx us':>11}{'torch us':>11}{'ratio':>8}{'copies':>8}",
    ]
    for (place, op, shape), sides in microseconds.items():
        if "steerx" in sides and "torch" in sides:
            ours, theirs = sides["steerx"], sides["torch"]
            copies = f"{ours / sides['copy']:8.1f}" if "copy" in sides else ""
            lines.append(
                f"{place:6}{op:24}{shape!s:44}{ours:11.1f}{theirs:11.1f}{theirs / ours:8.1f}{copies}"
            )
    with request.config.pluginmanager.getplugin("capturemanager").global_and_fixture_disabled():
        print("\n".join(lines))


@pytest.mark.parametrize(("op", "shape", "side"), RUNS)
@pytest.mark.parametrize("place", PLACES)
def test_speed(benchmark, table, place, op, shape, side):
    sides = op(shape, *inputs(shape, "cpu" if place == "cpu" else "cuda"))
    run, calls = repeated(sides[SIDES.index(side)], place)
    benchmark.group = f"{place} {op.__name__} {shape}"
    benchmark.extra_info["calls_per_round"] = calls
    benchmark.pedantic(run, rounds=ROUNDS, warmup_rounds=1)
    if benchmark.stats:  # None under --benchmark-disable
        table[place, op.__name__, shape][side] = benchmark.stats.stats.median / calls * 1e6
