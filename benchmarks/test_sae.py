"""SAEs beside sae-lens and embedding_bag: `pytest benchmarks/test_sae.py --benchmark-quiet`.

Each case checks that both sides agree, then times each. A table of medians and ratios ends the run. Without
sae-lens installed, its formulas in dense PyTorch stand in for it, and the table says so. STEERX_WIDE=1 times
the widest SAEs instead, which takes 8 GB.
"""

import functools
import importlib.util
import math
import os
import statistics
import time
from collections import defaultdict
from typing import NamedTuple

import pytest
import torch
from torch.nn.functional import embedding_bag

import steerx
from steerx.hf.structure import Site

ACTIVE = 64  # latents on a token, on average
CASE_SECONDS, ROUND_SECONDS = 0.3, 0.004
RIVAL = "sae-lens" if importlib.util.find_spec("sae_lens") else "dense"
DEVICES = ["cpu", *([pytest.param("cuda", marks=pytest.mark.cuda)] if torch.cuda.is_available() else [])]


class Case(NamedTuple):
    width: int
    size: int
    dtype: str
    activation: str
    tokens: int

    def __str__(self):
        return f"{self.width}x{self.size}-{self.dtype}-{self.activation}-{self.tokens}"


def cases(width, size, dtype, activations, tokens=(1, 512)):
    return [Case(width, size, dtype, activation, count) for activation in activations for count in tokens]


QUICK = [
    *cases(768, 4096, "float32", ["relu", "jumprelu", "topk", "gated"]),
    *cases(768, 4096, "bfloat16", ["jumprelu"], tokens=(1, 32)),  # stock bfloat16 can be very slow
    *cases(768, 24576, "float32", ["jumprelu", "topk"]),
    *cases(2304, 16384, "float32", ["jumprelu"]),
    *cases(2304, 16384, "bfloat16", ["jumprelu"], tokens=[1]),
]
WIDE = cases(3584, 131072, "float32", ["jumprelu"])
GPU_ONLY = cases(3584, 131072, "bfloat16", ["jumprelu", "topk"], tokens=(1, 512, 4096))
CASES = WIDE + GPU_ONLY if os.environ.get("STEERX_WIDE") else QUICK


@functools.lru_cache(maxsize=1)
def matrices(width, size, dtype, device):
    torch.manual_seed(0)
    W_dec = torch.empty(size, width, device=device).uniform_(-1, 1).mul_(math.sqrt(3 / width))
    W_dec = W_dec.to(getattr(torch, dtype))
    return W_dec.T.contiguous(), W_dec, W_dec.clone().T


@functools.lru_cache(maxsize=1)
def build(case, device):
    """An input, our SAE and the rival. The pre-activations are standard normal, less a bias."""
    W_enc, W_dec, our_W_enc = matrices(*case[:3], device)
    zeros, b_dec = W_dec.new_zeros(case.size), W_dec.new_full((case.width,), 0.01)
    cut = zeros + statistics.NormalDist().inv_cdf(1 - ACTIVE / case.size)
    theirs, ours = {
        "relu": ({"b_enc": -cut}, {"b_enc": -cut}),
        "jumprelu": ({"b_enc": zeros, "threshold": cut}, {"b_enc": zeros, "threshold": cut}),
        "topk": ({"b_enc": zeros}, {"b_enc": zeros, "k": ACTIVE}),
        "gated": ({"b_gate": -cut, "b_mag": zeros, "r_mag": zeros}, {"b_enc": zeros, "gate": (-cut, zeros)}),
    }[case.activation]
    sae = steerx.SAE(our_W_enc, W_dec, b_dec=b_dec, site=Site("block_output", 0), **ours)
    weights = {"W_enc": W_enc, "W_dec": W_dec, "b_dec": b_dec, **theirs}
    rival = sae_lens(case, weights) if RIVAL == "sae-lens" else functools.partial(dense, case, **weights)
    return torch.randn(case.tokens, case.width, device=device).to(W_dec.dtype), sae, rival


def sae_lens(case, weights):
    from sae_lens import SAE

    architecture = "standard" if case.activation == "relu" else case.activation
    config = {"d_in": case.width, "d_sae": case.size, "dtype": case.dtype, "k": ACTIVE, "device": "meta"}
    sae = SAE.from_dict(config | {"architecture": architecture})
    sae.load_state_dict(weights, assign=True)
    return lambda x: sae.decode(sae.encode(x))


def dense(case, x, W_enc, W_dec, b_dec, b_enc=None, threshold=None, b_gate=None, b_mag=None, r_mag=None):
    x = x - b_dec
    if case.activation == "gated":
        z = (x @ W_enc + b_gate > 0) * (x @ (W_enc * r_mag.exp()) + b_mag).relu()
    elif case.activation == "topk":
        pre = x @ W_enc + b_enc
        values, ids = pre.topk(ACTIVE, sorted=False)
        z = torch.zeros_like(pre).scatter_(1, ids, values.relu())
    else:
        pre = x @ W_enc + b_enc
        z = pre.relu() if threshold is None else pre.relu() * (pre > threshold)
    return z @ W_dec + b_dec


# Each returns a case's two sides: (steerx, rival).


def both(x, sae, rival):
    return lambda: sae.decode(sae.encode(x)), lambda: rival(x)


def decode(x, sae, _):
    latents, W_dec, b_dec = sae.encode(x), sae.W_dec, sae.b_dec
    used = latents.ids >= 0
    ids, values = latents.ids[used], latents.values[used].to(x.dtype)
    offsets = latents.counts.cumsum(0) - latents.counts
    return (
        lambda: steerx.ops.sae_decode(latents, W_dec, b_dec),
        lambda: embedding_bag(ids, W_dec, offsets, mode="sum", per_sample_weights=values) + b_dec,
    )


@functools.lru_cache(maxsize=1)
def checked_sides(op, case, device):
    sides = op(*build(case, device))
    ours, theirs = (side().float() for side in sides)
    # Rounding may switch a latent that is at its threshold, which 16 bits often do.
    errors = (ours - theirs).norm(dim=1) / theirs.norm(dim=1)
    assert errors.median() < (1e-4 if case.dtype == "float32" else 0.3) and errors.max() < 0.6
    return sides


def seconds(function, calls, device):
    start = time.perf_counter()
    for _ in range(calls):
        function()
    if device == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter() - start


@pytest.fixture(scope="module")
def table(request):
    microseconds = defaultdict(dict)
    yield microseconds
    lines = [
        f"\n\n{steerx.build_info()['in_use']}, {torch.get_num_threads()} threads",
        f"both: encode + decode against {RIVAL}; decode: against embedding_bag",
        f"{'':6}{'op':8}{'width x latents, tokens':36}{'steerx us':>12}{'rival us':>12}{'ratio':>8}",
    ]
    for (op, device, case), sides in sorted(microseconds.items(), key=lambda item: item[0][:2]):
        if len(sides) == 2:
            ours, theirs = sides["steerx"], sides["rival"]
            lines.append(f"{device:6}{op:8}{case!s:36}{ours:12.1f}{theirs:12.1f}{theirs / ours:8.1f}")
    with request.config.pluginmanager.getplugin("capturemanager").global_and_fixture_disabled():
        print("\n".join(lines))


@pytest.mark.parametrize("side", ["steerx", "rival"])
@pytest.mark.parametrize("op", [both, decode])
@pytest.mark.parametrize("case", CASES, ids=str)
@pytest.mark.parametrize("device", DEVICES)
@torch.no_grad()
def test_speed(benchmark, table, device, case, op, side):
    if device == "cpu" and case in GPU_ONLY:
        pytest.skip("too slow for a CPU")
    function = checked_sides(op, case, device)[side == "rival"]
    once = seconds(function, 1, device)
    once = once if once > ROUND_SECONDS else seconds(function, 1, device)  # the first may start threads
    calls = math.ceil(ROUND_SECONDS / once)
    rounds = 1 if once > 2 else max(3, min(21, int(CASE_SECONDS / (once * calls))))
    benchmark.group = f"{device} {op.__name__} {case}"
    benchmark.extra_info["calls_per_round"] = calls
    benchmark.pedantic(seconds, (function, calls, device), rounds=rounds)
    if benchmark.stats:  # None under --benchmark-disable
        table[op.__name__, device, case][side] = benchmark.stats.stats.median / calls * 1e6
