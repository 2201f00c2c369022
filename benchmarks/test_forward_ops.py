"""`linear` and `sibling_attention` beside PyTorch, on the CPU.

A timed call is one layer. Calls cycle through a model's layers, so weights come from memory as they do in
decoding, not from a cache.
"""

import functools
import itertools

import pytest
import torch

from steerx.ops import backends
from steerx.ops.attention import sibling_attention
from steerx.ops.linear import linear

pytestmark = pytest.mark.benchmark(max_time=0.1, min_rounds=3, disable_gc=True)


def llama_layer(hidden, kv, mlp):
    return [
        (hidden, hidden),
        (kv, hidden),
        (hidden, mlp),
        (mlp, hidden),
        (hidden, hidden),
        (kv, hidden),
        (mlp, hidden),
    ]


# The number of layers, and the [outputs, inputs] of a layer's weights.
MODELS = {
    "gpt2": (12, [(2304, 768), (768, 768), (3072, 768), (768, 3072)]),
    "smollm2-135m": (30, llama_layer(576, 192, 1536)),
    "smollm2-360m": (32, llama_layer(960, 320, 2560)),
    "gpt2-head": (2, [(50257, 768)]),
}
ROWS = {"float32": (1, 4, 20, 160), "bfloat16": (1, 20)}  # PyTorch's bfloat16 takes seconds at 160 rows
PRODUCTS = [
    (model, dtype, rows)
    for model in MODELS
    for dtype in ROWS
    for rows in ((1,) if model == "gpt2-head" else ROWS[dtype])
]


@functools.lru_cache(maxsize=1)
def model_weights(model, dtype):
    layers, shapes = MODELS[model]
    torch.manual_seed(0)
    first = [(torch.randn(shape) / shape[1] ** 0.5).to(getattr(torch, dtype)) for shape in shapes]
    if model == "gpt2":  # Conv1D stores [inputs, outputs]
        first = [weight.T.contiguous().T for weight in first]
    return [[weight.clone() for weight in first] for _ in range(layers)]


def packed_product(weight, rows):
    packed = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), rows)
    return lambda x: torch.ops.mkldnn._linear_pointwise(x, packed, None, "none", [], "")


def product(method, weight, rows):
    if method == "onednn-packed":
        return packed_product(weight, rows)
    return functools.partial(linear if method == "steerx" else torch.nn.functional.linear, weight=weight)


def record_speed(benchmark, flops):
    if benchmark.stats:
        benchmark.extra_info["gflops"] = flops / benchmark.stats["median"] / 1e9


@pytest.mark.parametrize("method", ["steerx", "torch", "onednn-packed"])
@pytest.mark.parametrize(("model", "dtype", "rows"), PRODUCTS)
def test_linear(benchmark, model, dtype, rows, method):
    if method == "onednn-packed" and not torch.backends.mkldnn.is_available():
        pytest.skip("torch was built without oneDNN")
    if method == "onednn-packed" and dtype == "bfloat16" and not torch.ops.mkldnn._is_mkldnn_bf16_supported():
        pytest.skip("oneDNN has no bfloat16 product on this processor")
    weights = model_weights(model, dtype)
    inputs = [torch.randn(rows, weight.shape[1]).to(weight.dtype) for weight in weights[0]]
    layers = itertools.cycle([[product(method, weight, rows) for weight in layer] for layer in weights])

    def run():
        return [multiply(x) for multiply, x in zip(next(layers), inputs, strict=True)]

    for out, x, weight in zip(run(), inputs, weights[0], strict=True):
        tolerance = max(1e-4, torch.finfo(x.dtype).eps)
        torch.testing.assert_close(out.float(), x.float() @ weight.float().T, rtol=tolerance, atol=tolerance)
    benchmark.group = f"linear {model} {dtype} rows={rows}"
    benchmark(run)
    record_speed(benchmark, 2 * rows * sum(weight.numel() for weight in weights[0]))


@pytest.mark.parametrize("method", ["steerx", "torch"])
@pytest.mark.parametrize("siblings", [1, 20])
@pytest.mark.parametrize("prefix", [32, 512, 2048])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(("heads", "kv_heads"), [(12, 12), (9, 3), (15, 5)])
def test_sibling_attention(benchmark, heads, kv_heads, dtype, prefix, siblings, method):
    """The baseline is the op's definition: one scaled_dot_product_attention that repeats no head."""
    torch.manual_seed(0)
    query = torch.randn(1, siblings, heads, 64).to(getattr(torch, dtype))
    cache = torch.randn(2, 1, kv_heads, prefix + siblings, 64).to(query.dtype)
    layers = itertools.cycle([tuple(cache.clone()) for _ in range(12)])

    def run():
        return sibling_attention(query, *next(layers), None, 0.125)

    with backends.use_on_cpu(backends.PYTORCH):
        expected = sibling_attention(query.double(), *cache.double(), None, 0.125)
    with backends.use_on_cpu(backends.backend_for(query) if method == "steerx" else backends.PYTORCH):
        torch.testing.assert_close(
            run().double(), expected, rtol=0, atol=max(1e-5, torch.finfo(query.dtype).eps)
        )
        benchmark.group = f"attention heads={heads}/{kv_heads} {dtype} prefix={prefix} siblings={siblings}"
        benchmark(run)
    record_speed(benchmark, 4 * siblings * heads * (prefix + 1) * 64)
