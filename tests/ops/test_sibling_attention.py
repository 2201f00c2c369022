import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from steerx.ops.attention import sibling_attention
from tests.ops.cases import DTYPES, INF, NAN, dtypes, randn, seeded, seeds


def cache_view(tensor):
    """The same values inside a larger buffer of NaN."""
    batch, heads, slots, size = tensor.shape
    return tensor.new_full((batch, heads, slots + 5, size + 1), NAN)[:, :, :slots, :size].copy_(tensor)


def operands(batch, siblings, kv_heads, group, prefix, key_size, value_size, dtype=torch.float32, seed=0):
    query = randn(batch, kv_heads * group, siblings, key_size, seed=seed).transpose(1, 2)
    keys = randn(batch, kv_heads, prefix + siblings, key_size, seed=seed + 1)
    values = randn(batch, kv_heads, prefix + siblings, value_size, seed=seed + 2)
    mask = randn(batch, siblings, prefix, seed=seed + 3) > -0.5
    return query.to(dtype), cache_view(keys.to(dtype)), cache_view(values.to(dtype)), mask


def oracle(query, keys, values, mask, scale):
    """Each sibling as a sequence of its own, in float64."""
    batch, siblings, heads, _ = query.shape
    prefix = keys.shape[2] - siblings
    keys, values = (tensor.double().repeat_interleave(heads // keys.shape[1], 1) for tensor in (keys, values))
    out = torch.empty(batch, siblings, heads, values.shape[3], dtype=torch.float64)
    for b in range(batch):
        for k in range(siblings):
            slots = [*(range(prefix) if mask is None else mask[b, k].nonzero()[:, 0].tolist()), prefix + k]
            scores = (keys[b, :, slots] * query[b, k, :, None].double()).sum(2) * scale
            out[b, k] = (scores.softmax(1)[..., None] * values[b, :, slots]).sum(1)
    return out


def check(device, query, keys, values, mask, scale=0.125, atol=1e-5):
    out = sibling_attention(*(x if x is None else x.to(device) for x in (query, keys, values, mask)), scale)
    assert out.dtype == query.dtype and out.is_contiguous()
    expected, rtol = oracle(query, keys, values, mask, scale), torch.finfo(query.dtype).eps / 2
    torch.testing.assert_close(out.cpu().double(), expected, rtol=rtol, atol=atol, equal_nan=True)


few, sizes = st.integers(1, 3), st.integers(1, 70)


@seeded
@given(
    st.tuples(few, st.integers(1, 7), few, few, st.integers(0, 150), sizes, sizes),
    dtypes,
    st.booleans(),
    seeds,
)
def test_any_size(cpu_kernels, shape, dtype, masked, seed):
    query, keys, values, mask = operands(*shape, dtype, seed)
    check(cpu_kernels, query, keys, values, mask if masked else None)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("threads", [2, 5])
def test_threads_share_heads_and_prefix(cpu_kernels, two_threads, dtype, threads):
    torch.set_num_threads(threads)
    for shape in (1, 20, 3, 3, 300, 64, 64), (1, 1, 1, 4, 2049, 128, 128), (1, 67, 1, 3, 40, 32, 16):
        check(cpu_kernels, *operands(*shape, dtype))


@pytest.mark.parametrize(
    "shape",
    [(2, 5, 2, 3, 19, 8, 12), (2, 1, 2, 2, 9, 8, 8), (1, 256, 1, 1, 0, 4, 4), (1, 2, 1, 2, 5, 1100, 600)],
    ids=str,
)
def test_every_back_end_with_every_kind_of_mask(real_device, shape):
    query, keys, values, mask = operands(*shape)
    for kind in None, mask, mask[:, :1].expand_as(mask), mask[:1, :1].expand_as(mask), torch.zeros_like(mask):
        check(real_device, query, keys, values, kind, atol=5e-5)


@pytest.mark.parametrize("dtype", [*DTYPES[1:], torch.float64], ids=str)
def test_every_back_end_in_other_dtypes(real_device, dtype):
    check(real_device, *operands(2, 5, 2, 3, 19, 16, 16, dtype), atol=8 * torch.finfo(dtype).eps)


def test_last_dimensions_may_have_gaps(real_device):
    check(real_device, *(x.repeat_interleave(2, -1)[..., ::2] for x in operands(2, 3, 2, 2, 11, 8, 8)))


def test_a_window_far_into_the_prefix_and_scores_far_apart(real_device, two_threads):
    query, keys, values, mask = operands(1, 4, 1, 2, 700, 32, 32)
    mask[..., :450] = False
    mask[0, 3, 130] = True  # the only slot that any query sees in its block
    keys[:, :, 131:450] *= 1e4
    check(real_device, query, keys, values, mask)
    check(real_device, query, keys, values, mask, scale=-30.0, atol=1e-3)


def test_a_nan_reaches_only_the_queries_that_see_it(cpu_kernels, two_threads):
    query, keys, values, mask = operands(2, 4, 3, 2, 300, 16, 16)
    query[0, 1, 5, 0] = keys[0, 0, 7, 3] = keys[1, 1, 302, 0] = values[1, 2, 301, 4] = NAN
    keys[1, 0, 200, 0] = INF
    check(cpu_kernels, query, keys, values, mask)


def test_no_siblings_or_no_batch(real_device):
    check(real_device, *operands(0, 3, 2, 2, 5, 8, 8))
    check(real_device, *operands(2, 0, 2, 2, 5, 8, 8))


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("query", None, TypeError),
        ("query", torch.ones(2, 4, 8), ValueError),
        ("query", torch.ones(1, 2, 3, 8), ValueError),
        ("keys", torch.ones(1, 2, 1, 8), ValueError),
        ("keys", torch.ones(2, 2, 7, 8), ValueError),
        ("keys", torch.ones(1, 2, 7, 4), ValueError),
        ("keys", torch.ones(1, 0, 7, 8), ValueError),
        ("keys", torch.ones(1, 2, 7, 8).half(), TypeError),
        ("values", torch.ones(1, 2, 6, 8), ValueError),
        ("values", torch.ones(1, 2, 7, 8, device="meta"), ValueError),
        ("mask", torch.ones(1, 2, 5), TypeError),
        ("mask", torch.ones(1, 1, 5).bool(), ValueError),
        ("scale", "1", TypeError),
    ],
)
def test_a_bad_argument_is_named(name, value, error):
    good = dict(
        zip(("query", "keys", "values", "mask"), operands(1, 2, 2, 2, 5, 8, 8), strict=True), scale=1.0
    )
    with pytest.raises(error, match=name):
        sibling_attention(**good | {name: value})
