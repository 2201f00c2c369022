"""sae_encode and sae_decode on every back end, against dense formulas in float64."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from steerx.ops import Latents, sae_decode, sae_encode
from steerx.ops.sae import product as sae_product
from tests.ops.cases import DTYPES, INF, NAN, dtypes, layouts, randn, seeded, seeds

ACTIVATIONS = ["relu", "jumprelu", "topk", "gated"]


def quarters(*shape, seed):
    """Short sums of their products with -1, 0 and 1 are exact in every dtype, so rounding excuses nothing."""
    return (randn(*shape, seed=seed) * 3).round().clamp(-6, 6) / 4


def encoder(activation, rows, size, dtype=torch.float32, seed=0, k=5):
    arguments = {
        "x": randn(rows, 7, seed=seed).round().clamp(-1, 1),
        "W_enc": quarters(7, size, seed=seed + 1),
        "b_enc": quarters(size, seed=seed + 2) - 1.125,
    }
    if activation == "jumprelu":
        arguments["threshold"] = quarters(size, seed=seed + 3) + 0.125  # some negative, some met exactly
    if activation == "topk":
        arguments["k"] = k
    if activation == "gated":
        arguments["gate"] = quarters(size, seed=seed + 3) + 0.125, quarters(size, seed=seed + 4) / 2
    return moved(arguments, dtype)


def moved(value, to):
    if isinstance(value, dict):
        return {name: moved(item, to) for name, item in value.items()}
    if isinstance(value, tuple):
        return tuple(moved(item, to) for item in value)
    return value.to(to) if isinstance(value, torch.Tensor) else value


def dense_latents(x, W_enc, b_enc, threshold=None, k=None, gate=None):
    x, W_enc, b_enc = x.double(), W_enc.double(), b_enc.double()
    pre = x @ W_enc + b_enc
    if gate is not None:
        return (x @ W_enc + gate[0] > 0) * (x @ (W_enc * gate[1].double().exp()) + b_enc).relu()
    if k is not None:
        return pre.relu() * (pre.argsort(dim=-1, descending=True, stable=True).argsort(dim=-1) < k)
    return pre.relu() if threshold is None else pre.relu() * (pre > threshold)


def check_encoding(arguments, device, capacity=None):
    latents = sae_encode(**moved(arguments, device), capacity=capacity)
    expected = dense_latents(**arguments)
    assert latents.counts.tolist() == (expected > 0).sum(1).tolist()
    slots = latents.ids.shape[1]
    assert slots == (capacity or min(arguments.get("k", max(latents.counts.tolist())), latents.size))
    for ids, values, row in zip(
        latents.ids.tolist(), latents.values.tolist(), expected.tolist(), strict=True
    ):
        active = [latent for latent, value in enumerate(row) if value > 0]
        active = (sorted(active, key=lambda latent: -row[latent]) if "k" in arguments else active)[:slots]
        spare = slots - len(active)
        assert ids == active + [-1] * spare
        assert values == pytest.approx([row[latent] for latent in active] + [0.0] * spare, abs=1e-5)
    return latents


@seeded
@given(
    activation=st.sampled_from(ACTIVATIONS),
    rows=st.integers(1, 3),
    size=st.integers(1, 140),
    k=st.integers(1, 40),
    capacity=st.none() | st.integers(1, 50),
    dtype=dtypes,
    seed=seeds,
)
def test_encode(device, activation, rows, size, k, capacity, dtype, seed):
    check_encoding(encoder(activation, rows, size, dtype, seed, k), device, capacity)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_no_latent_is_dropped(device, activation):
    latents = check_encoding(encoder(activation, 2, 8203, k=300), device)
    assert latents.counts.min() > 256


@pytest.mark.parametrize("activation", ["relu", "topk"])
def test_chunks_of_different_widths_are_joined(real_device, activation, monkeypatch):
    for budget in ("_CPU_CHUNK_BYTES", "_GPU_CHUNK_BYTES"):
        monkeypatch.setattr(sae_product, budget, 1)
    arguments = encoder(activation, 2 * sae_product._FEWEST_ROWS + 1, 1100)
    arguments["x"][-1] = 0
    check_encoding(arguments, real_device)


def test_the_dense_product_is_never_whole():
    arguments = encoder("topk", 600, 2**16)
    with torch.profiler.profile(profile_memory=True) as profile:
        sae_encode(**arguments)
    assert 0 < max(event.self_cpu_memory_usage for event in profile.events()) < 600 * 2**16


@pytest.mark.parametrize("settings", [{}, {"k": 3}, {"threshold": torch.tensor([0, 0, -INF, 0, 1.0, -3])}])
def test_nan_is_never_active_and_infinity_is(device, settings):
    b_enc = torch.tensor([NAN, INF, -INF, 0.0, 2.0, -1.0])
    arguments = moved({"x": torch.ones(1), "W_enc": torch.zeros(1, 6), "b_enc": b_enc, **settings}, device)
    assert sae_encode(**arguments).to_dense().tolist() == [0, INF, 0, 0, 2, 0]


def decoder(rows, slots, width, dtype=torch.float32, seed=0, size=23):
    generator = torch.Generator().manual_seed(seed)
    ids = torch.randint(-2, size + 2, (rows, slots), generator=generator)
    counts = torch.randint(-1, slots + 3, (rows,), generator=generator, dtype=torch.int32)
    counts[:1] = slots
    weights = quarters(size, width, seed=seed + 1).to(dtype), quarters(width, seed=seed + 2).to(dtype)
    return ids, quarters(rows, slots, seed=seed + 3), counts, *weights


def decode(ids, values, counts, W_dec, b_dec):
    return sae_decode(Latents(ids, values, counts, len(W_dec)), W_dec, b_dec).cpu()


def summed_by_hand(ids, values, counts, W_dec, b_dec):
    out = torch.zeros(len(ids), W_dec.shape[1], dtype=torch.float64)
    for row, count in enumerate(counts.tolist()):
        for latent, value in list(zip(ids[row].tolist(), values[row].tolist(), strict=True))[: max(count, 0)]:
            if 0 <= latent < len(W_dec):
                out[row] += value * W_dec[latent].double()
    return (out if b_dec is None else out + b_dec).to(W_dec.dtype)


@seeded
@given(st.integers(0, 3), st.integers(0, 14), st.integers(1, 80), dtypes, seeds, st.booleans())
def test_decode(device, rows, slots, width, dtype, seed, biased):
    *arguments, b_dec = decoder(rows, slots, width, dtype, seed)
    arguments = (*arguments, b_dec if biased else None)
    assert torch.equal(decode(*moved(arguments, device)), summed_by_hand(*arguments))


# These give CUDA its narrowest, a middle and its widest tiles.
@pytest.mark.parametrize(
    ("rows", "slots", "width", "dtype"),
    [(1, 300, 200, DTYPES[0]), (3, 70, 2819, DTYPES[2]), (133, 11, 264, DTYPES[1])],
)
def test_decode_large(device, two_threads, rows, slots, width, dtype):
    arguments = decoder(rows, slots, width, dtype)
    assert torch.equal(decode(*moved(arguments, device)), summed_by_hand(*arguments))


def test_decode_reads_only_active_rows(device):
    W_dec = torch.tensor([[NAN, NAN], [1.0, 2.0], [INF, NAN]], device=device)
    ids = torch.tensor([-1, 1, 2**62, -(2**63), 2], device=device)
    values = torch.tensor([NAN, 3.0, NAN, INF, 1.0], device=device)
    latents = Latents(ids, values, torch.tensor(4, dtype=torch.int32, device=device), 3)
    assert sae_decode(latents, W_dec).tolist() == [3, 6]
    assert latents.to_dense().tolist() == [0, 3, 0]


def test_any_layout(device):
    arguments = encoder("jumprelu", 2, 37)
    expected = dense_latents(**arguments).float()
    for tensors in zip(*map(layouts, moved(arguments, device).values()), strict=True):
        assert torch.equal(
            sae_encode(**dict(zip(arguments, tensors, strict=True))).to_dense().cpu(), expected
        )
    ids, values, counts, *weights = arguments = decoder(2, 6, 19)
    other_dtypes = moved((ids.int(), values.double(), counts.long(), *weights), device)
    for tensors in [*zip(*map(layouts, moved(arguments, device)), strict=True), other_dtypes]:
        assert torch.equal(decode(*tensors), summed_by_hand(*arguments))


@pytest.mark.parametrize("tokens", [(), (0,), (2, 3), (2, 0), (2, 1, 3)])
@pytest.mark.parametrize("activation", ["relu", "topk"])
def test_any_leading_dimensions(real_device, activation, tokens):
    arguments = encoder(activation, 1, 20) | {"x": randn(*tokens, 7).round().clamp(-1, 1)}
    expected, W_dec = dense_latents(**arguments).float(), quarters(20, 7, seed=9)
    latents = sae_encode(**moved(arguments, real_device))
    assert torch.equal(latents.to_dense().cpu(), expected)
    assert torch.equal(sae_decode(latents, W_dec.to(real_device)).cpu(), expected @ W_dec)


def test_neither_autograd_nor_autocast_applies(real_device):
    x, W_enc = randn(500, 8).to(real_device), randn(8, 30, seed=1).to(real_device)
    with torch.autocast(real_device.type, torch.bfloat16):
        latents = sae_encode(x.requires_grad_(), torch.nn.Parameter(W_enc))
        out = sae_decode(latents, torch.nn.Parameter(W_enc.T.contiguous()))
    assert not latents.values.requires_grad and not out.requires_grad
    torch.testing.assert_close(out, (x @ W_enc).relu() @ W_enc.T, atol=1e-4, rtol=1e-4)


def test_opcheck(real_device):
    vectors = randn(3, 40).to(real_device).unbind()
    products = randn(3, 40, seed=1).to(real_device, torch.bfloat16)
    torch.library.opcheck(torch.ops.steerx.sae_encode.default, (products, *vectors, None, 6))
    torch.library.opcheck(torch.ops.steerx.sae_decode.default, moved(decoder(3, 6, 10), real_device))


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("dynamic", [False, True])
def test_compiles_to_one_graph(activation, dynamic):
    def reconstruct(arguments, W_dec):
        return sae_decode(sae_encode(**arguments, capacity=None if "k" in arguments else 40), W_dec)

    arguments, W_dec = encoder(activation, 3, 40), quarters(40, 7, seed=9)
    torch.compiler.reset()
    out = torch.compile(reconstruct, fullgraph=True, dynamic=dynamic, backend="aot_eager")(arguments, W_dec)
    torch.testing.assert_close(out, dense_latents(**arguments).float() @ W_dec)


@pytest.mark.cuda
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_a_cuda_graph_holds_both(activation):
    arguments, W_dec = moved(encoder(activation, 3, 40), "cuda"), quarters(40, 7, seed=9).cuda()
    sae_decode(sae_encode(**arguments, capacity=40), W_dec)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = sae_decode(sae_encode(**arguments, capacity=40), W_dec)
    arguments["x"].neg_()
    graph.replay()
    torch.testing.assert_close(out, dense_latents(**arguments).float() @ W_dec)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": [1.0]}, TypeError, "x must be a tensor"),
        ({"x": torch.zeros(2, 8)}, ValueError, "x must have shape"),
        ({"x": torch.zeros(())}, ValueError, "x must have shape"),
        ({"x": torch.zeros(2, 7).half()}, TypeError, "x must have dtype"),
        ({"x": torch.zeros(2, 7, device="meta")}, ValueError, "x must be on device"),
        ({"W_enc": torch.zeros(7)}, ValueError, "W_enc must have shape"),
        ({"W_enc": torch.zeros(7, 0)}, ValueError, "W_enc must not be empty"),
        ({"W_enc": torch.zeros(7, 9).double()}, TypeError, "W_enc must have dtype"),
        ({"b_enc": torch.zeros(8)}, ValueError, "b_enc must have shape"),
        ({"threshold": 0.5}, TypeError, "threshold must be a tensor"),
        ({"k": 0}, ValueError, "k must be at least 1"),
        ({"k": 2.0}, TypeError, "k must be an int"),
        ({"k": 2, "threshold": torch.zeros(9)}, ValueError, "at most one"),
        ({"gate": torch.zeros(9)}, TypeError, "gate must be a pair"),
        ({"gate": (torch.zeros(9), torch.zeros(3))}, ValueError, "r_mag must have shape"),
        ({"capacity": -1}, ValueError, "capacity must be"),
        ({"capacity": 2**70}, ValueError, "capacity must be"),
    ],
)
def test_encode_names_a_bad_argument(change, error, message):
    with pytest.raises(error, match=message):
        sae_encode(**encoder("relu", 2, 9) | change)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"ids": None}, TypeError, "latents.ids must be a tensor"),
        ({"ids": torch.zeros(2, 3)}, TypeError, "latents.ids must have dtype"),
        ({"values": torch.zeros(2, 4)}, ValueError, "latents.values must have shape"),
        ({"counts": torch.zeros(1, dtype=torch.int32)}, ValueError, "latents.counts must have shape"),
        ({"size": 24}, ValueError, "an SAE of 24 latents"),
        ({"W_dec": torch.zeros(23)}, ValueError, "W_dec must have shape"),
        ({"W_dec": torch.zeros(23, 5, device="meta")}, ValueError, "must be on device"),
        ({"b_dec": torch.zeros(4)}, ValueError, "b_dec must have shape"),
        ({"b_dec": torch.zeros(5).half()}, TypeError, "b_dec must have dtype"),
    ],
)
def test_decode_names_a_bad_argument(change, error, message):
    names = ["ids", "values", "counts", "W_dec", "b_dec"]
    fields = dict(zip(names, decoder(2, 3, 5), strict=True), size=23) | change
    weights = fields.pop("W_dec"), fields.pop("b_dec")
    with pytest.raises(error, match=message):
        sae_decode(Latents(**fields), *weights)
