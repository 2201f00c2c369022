"""Calls of every op with sound arguments of random sizes, some of which are then spoiled."""

import random

import torch

from steerx import ops
from steerx.ops.attention import sibling_attention
from steerx.ops.linear import linear

_SIZES = [0, 1, 1, 2, 3, 7, 8, 15, 16, 17, 33, 65]
_INTS = [0, 1, -1, 5, 1000, 2**31 - 1, 2**31, -(2**31), 2**63 - 1, -(2**63)]
_FLOATS = [0.0, 0.5, -1.0, 1e-45, 3e38, torch.inf, -torch.inf, torch.nan]
_OTHERS = [None, True, "none", [1], (), 1j, 2**64, 10**400, 1e300]
_DTYPES = [torch.float32, torch.bfloat16, torch.float16, torch.float64]
_ODD_DTYPES = [torch.int64, torch.int32, torch.uint8, torch.bool, torch.complex64]


def try_call(seed):
    """Make one call. True if it was accepted; anything but a plain refusal is raised."""
    rng = random.Random(seed)
    function, arguments = _sound_call(rng, torch.Generator().manual_seed(seed))
    for index in rng.sample(range(len(arguments)), rng.choice([0, 1, 1, 1, 2])):
        arguments[index] = _spoiled(rng, arguments[index])
    try:
        function(*arguments)
    except (ValueError, TypeError):
        return False
    except RuntimeError as error:  # how torch.ops refuses an argument that is not of the schema's type
        if not isinstance(function, torch._ops.OpOverloadPacket) or "Declaration: steerx::" not in str(error):
            raise
        return False
    return True


def _sound_call(rng, generator):
    b, k, h, g = rng.randrange(4), rng.choice(_SIZES), rng.choice(_SIZES), rng.randint(1, 2)
    v, dtype = rng.choice([*_SIZES, 257, 4099]), rng.choice(_DTYPES[:3])

    def real(*shape, dtype=dtype):
        return torch.randn(shape, generator=generator).to(dtype)

    def single(*shape):
        return real(*shape, dtype=torch.float32)

    def maybe(value):
        return rng.choice([value, None])

    def shift(scores, ids, top_scores, counts, *rest):
        return ops.shift_logits(scores, ops.Candidates(ids, top_scores, counts), *rest)

    def normalize(ids, top_scores, counts, *rest):
        return ops.normalize_values(ops.Candidates(ids, top_scores, counts), *rest)

    def encode(x, weight, bias, threshold, k, b_gate, r_mag, capacity):
        gate = None if b_gate is None else (b_gate, r_mag)
        return ops.sae_encode(x, weight, bias, threshold=threshold, k=k, gate=gate, capacity=capacity)

    def decode(ids, values, counts, size, *rest):
        return ops.sae_decode(ops.Latents(ids, values, counts, size), *rest)

    ids = torch.randint(-1, v + 1, (b, k), generator=generator)
    counts = torch.randint(k + 1, (b,), generator=generator).int()
    slots, mode, flag = [ids, single(b, k), counts], rng.choice(ops.NORMALIZATIONS), rng.random() < 0.5
    rule = rng.choice(
        [[None] * 4, [single(v), *[None] * 3], [None, k + 1, None, None], [None, None, real(v), real(v)]]
    )
    keys, raw = real(b, g, v + k, h), torch.ops.steerx
    head = [real(b, v), single(b, h), real(v, h), single(g, v), maybe(counts.long() - 1)]
    calls = [
        lambda: (ops.select_candidates, [real(b, v), maybe(k + 1), maybe(0.9), maybe(h + 1)]),
        lambda: (ops.candidate_margins, [real(b, k, h), real(*[g] * flag, h), maybe(0.5), maybe(counts)]),
        lambda: (shift, [real(b, v), *slots, single(b, k), rng.choice([2.0, single(b)]), mode, flag, g == 1]),
        lambda: (
            ops.head_shift,
            [*head, rng.choice([2.0, single(b)]), maybe(k + 1), maybe(0.9), maybe(h + 1), mode, flag],
        ),
        lambda: (
            raw.head_shift,
            [*head, maybe(single(b)), 1.0, min(k, v), 0.9, flag, min(k, v, 3), mode, g == 1],
        ),
        lambda: (normalize, [*slots, single(b, k), mode, flag]),
        lambda: (encode, [real(b, h), real(h, v), maybe(real(v)), *rule, maybe(k + 1)]),
        lambda: (decode, [*slots, v, real(v, h), maybe(real(h))]),
        lambda: (linear, [real(b, k, h), real(v, h), maybe(real(v))]),
        lambda: (
            sibling_attention,
            [real(b, k, 2 * g, h), keys, keys.clone(), maybe(real(b, k, v) > 0), 0.5],
        ),
        lambda: (raw.select_candidates, [real(b, v), min(k, v), 0.9, flag]),
        lambda: (raw.candidate_margins, [real(b, k, h), real(g, h), maybe(real(g)), 0.5, maybe(counts)]),
        lambda: (
            raw.shift_logits,
            [real(b, v), *slots, single(b, k), maybe(single(b)), 1.0, mode, flag, g == 1],
        ),
        lambda: (raw.sae_encode, [real(b, v), *(maybe(single(v)) for _ in range(3)), None, k]),
        lambda: (raw.sae_decode, [*slots, real(v, h), maybe(real(h))]),
    ]
    return rng.choice(calls)()


def _spoiled(rng, value):
    if not torch.is_tensor(value) or rng.random() < 0.05:
        return rng.choice([*_INTS, *_FLOATS, *_OTHERS, torch.ones(3), torch.tensor(2)])
    dim = rng.randrange(value.ndim)
    extremes = _FLOATS if value.is_floating_point() else _INTS
    extreme = torch.tensor(rng.choice(extremes)).to(value.dtype)
    twice = torch.cat([value, value], dim)
    ways = [
        # The same shape and numbers, laid out in other ways.
        lambda: value.transpose(0, -1).contiguous().transpose(0, -1),
        lambda: torch.stack([value, value], -1)[..., 1],
        lambda: twice.narrow(dim, value.shape[dim], value.shape[dim]),
        lambda: torch.cat([extreme[None], value.flatten()])[1:].view(value.shape),
        # Other numbers.
        lambda: extreme.expand(value.shape),
        lambda: value.index_fill(dim, torch.arange(0, value.shape[dim], 2), extreme),
        lambda: value.to(rng.choice(_DTYPES)).requires_grad_(),
        # Another kind of tensor.
        lambda: value.to(rng.choice(_DTYPES + _ODD_DTYPES)),
        lambda: rng.choice([value.to_sparse(), value.to("meta")]),
        lambda: rng.choice(
            [twice, value[None], value.flatten(), extreme, value.narrow(dim, 0, value.shape[dim] // 2)]
        ),
    ]
    return rng.choice(ways)()
