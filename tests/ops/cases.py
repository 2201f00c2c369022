"""Inputs shared by the ops' tests."""

import math

import torch
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

INF, NAN = math.inf, math.nan
DTYPES = [torch.float32, torch.bfloat16, torch.float16]

# The back-end fixture only selects kernels, so examples can share it.
seeded = settings(
    max_examples=40, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
seeds = st.integers(0, 2**31 - 1)
dtypes = st.sampled_from(DTYPES)


def randn(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def sprinkle(tensor, specials, seed, share=0.1):
    """A copy with about `share` of the entries drawn from `specials`."""
    generator = torch.Generator().manual_seed(seed + 1)
    picks = torch.tensor(specials)[torch.randint(len(specials), tensor.shape, generator=generator)]
    return torch.where(torch.rand(tensor.shape, generator=generator) < share, picks.to(tensor.dtype), tensor)


# Each turns normal noise [B, V] into a kind of row.
ROWS = {
    "normal": lambda x, seed: 3 * x,
    "flat": lambda x, seed: torch.full_like(x, -1.5),
    "ascending": lambda x, seed: x.sort().values,
    "descending": lambda x, seed: x.sort(descending=True).values,
    "few_values": lambda x, seed: x.round(),
    "negative": lambda x, seed: x - 100,
    "zeros": lambda x, seed: sprinkle(-x.abs(), [0.0, -0.0], seed),
    "subnormal": lambda x, seed: (x * 3).round() * 1e-45,
    "mostly_banned": lambda x, seed: sprinkle(x, [-INF], seed, share=0.995),
    "banned": lambda x, seed: sprinkle(x, [-INF, NAN], seed, share=1.0),
    "special": lambda x, seed: sprinkle(x, [INF, -INF, NAN, -NAN, 3e38, -3.4e38], seed, share=0.02),
    "nans": lambda x, seed: sprinkle(x, [NAN, -NAN], seed, share=0.6),
}


def score_rows(kind, batch, vocab, dtype=torch.float32, seed=0):
    return ROWS[kind](randn(batch, vocab, seed=seed), seed).to(dtype)


def offset_view(tensor, offset=1):
    """The same values, starting `offset` elements into a buffer and ending where it ends."""
    buffer = tensor.new_empty(tensor.numel() + offset)
    return buffer[offset:].view(tensor.shape).copy_(tensor)


def layouts(tensor):
    """The same values at an odd address, with rows apart, with gaps between elements, and transposed."""
    yield offset_view(tensor)
    yield torch.cat([tensor, tensor[..., :3]], -1)[..., : tensor.shape[-1]]
    yield torch.stack([tensor, tensor], -1)[..., 1]
    yield tensor.transpose(0, -1).contiguous().transpose(0, -1)
