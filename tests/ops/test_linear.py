import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from steerx.ops import backends
from steerx.ops import linear as linear_module
from steerx.ops.linear import linear, linear_is_faster
from tests.ops.cases import DTYPES, INF, NAN, dtypes, layouts, randn, seeded, seeds

both_layouts = pytest.mark.parametrize("transposed", [False, True], ids=["linear", "conv1d"])


def fenced(matrix):
    """The same values at an odd address, with NaN before, between and after the rows."""
    buffer = matrix.new_full((len(matrix) + 2, matrix.shape[1] + 3), NAN)
    return buffer[1:-1, 1:-2].copy_(matrix)


def operands(rows, inputs, outputs, dtype, transposed, seed=0):
    weight = (randn(outputs, inputs, seed=seed + 1) / inputs**0.5).to(dtype)
    weight = fenced(weight.T).T if transposed else fenced(weight)
    return randn(rows, inputs, seed=seed).to(dtype), weight, randn(outputs, seed=seed + 2).to(dtype)


def check(x, weight, bias=None):
    expected = x.double() @ weight.double().T + (0 if bias is None else bias.double())
    out = linear(x, weight, bias)
    assert out.dtype == x.dtype
    # One rounding to the output's dtype, on top of a float32 sum.
    torch.testing.assert_close(out.double(), expected, rtol=torch.finfo(x.dtype).eps / 2, atol=1e-5)


@both_layouts
@seeded
@given(st.integers(1, 30), st.integers(1, 150), st.integers(1, 150), dtypes, st.booleans(), seeds)
def test_any_size(cpu_kernels, transposed, rows, inputs, outputs, dtype, biased, seed):
    x, weight, bias = operands(rows, inputs, outputs, dtype, transposed, seed)
    check(x, weight, bias if biased else None)


@both_layouts
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_tile_height_and_several_blocks(cpu_kernels, two_threads, transposed, dtype):
    for rows in range(1, 15):
        check(*operands(rows, 128, 192, dtype, transposed))
    for shape in (21, 576, 192), (7, 2113, 70), (200, 65, 131), (96, 1024, 5):
        check(*operands(*shape, dtype, transposed))
    for shape in (100, 20, 2100), (1, 1, 50001):
        check(*operands(*shape, dtype, transposed))


@both_layouts
def test_a_row_depends_on_neither_other_rows_nor_threads(cpu_kernels, two_threads, transposed):
    x, weight, bias = operands(110, 1100, 135, torch.float32, transposed)
    together = linear(x, weight, bias)
    for threads, rows in (1, 1), (2, 2), (3, 7), (1, 20), (5, 21), (3, 100):
        torch.set_num_threads(threads)
        assert torch.equal(linear(x[-rows:], weight, bias), together[-rows:])


@both_layouts
def test_special_values_reach_only_their_own_outputs(cpu_kernels, transposed):
    x, weight, bias = operands(8, 37, 45, torch.float32, transposed)
    x[2, 36], x[5, 0], weight[44, 36] = INF, NAN, -INF
    expected = (x[:, None].double() * weight.double()).sum(2) + bias
    torch.testing.assert_close(linear(x, weight, bias), expected.float(), equal_nan=True)
    check(*operands(8, 33, 41, torch.float32, transposed))  # nothing lingers in the scratch space


def test_strides_and_leading_dimensions(real_device):
    x, weight, bias = (tensor.to(real_device) for tensor in operands(6, 20, 9, torch.float32, False))
    for some_x, some_weight in zip(layouts(x), layouts(weight), strict=True):
        check(some_x, some_weight, bias.repeat_interleave(2)[::2])
    check(x.view(2, 1, 3, 20), weight, bias)
    check(x[0], weight, bias)
    check(x[:1].expand(4, 20), weight[:1].expand(9, 20), bias[:1].expand(9))
    check(x, weight[:, :1].expand(9, 20))


def test_empty_sizes_and_other_dtypes(real_device):
    x, weight, bias = (tensor.to(real_device) for tensor in operands(6, 20, 9, torch.float64, False))
    check(x, weight, bias)
    x, weight, bias = x.float(), weight.float(), bias.float()
    check(x[:0], weight, bias)
    check(x[:, :0], weight[:, :0], bias)
    check(x, weight[:0], bias[:0])


def test_reads_a_parameter_in_place(real_device):
    layer, x = torch.nn.Linear(16, 4, device=real_device), randn(3, 16).to(real_device)
    assert not linear(x, layer.weight, layer.bias).requires_grad
    layer.weight.data.neg_()
    check(x, layer.weight, layer.bias)


class Doubled(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        result = super().__torch_function__(function, types, args, kwargs)
        return 2 * result if function is torch.nn.functional.linear else result


def test_a_tensor_subclass_keeps_its_own_product():
    x, weight, _ = operands(3, 16, 4, torch.float32, False)
    torch.testing.assert_close(linear(x, weight.as_subclass(Doubled)).tolist(), (2 * x @ weight.T).tolist())


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("x", [1.0] * 4, TypeError),
        ("x", torch.ones(()), ValueError),
        ("x", torch.ones(2, 5), ValueError),
        ("x", torch.ones(2, 4).half(), TypeError),
        ("weight", None, TypeError),
        ("weight", torch.ones(4), ValueError),
        ("weight", torch.ones(3, 4).to_sparse(), TypeError),
        ("weight", torch.ones(3, 4, device="meta"), ValueError),
        ("bias", 1.0, TypeError),
        ("bias", torch.ones(2), ValueError),
        ("bias", torch.ones(3).half(), TypeError),
        ("bias", torch.ones(3, device="meta"), ValueError),
    ],
)
def test_a_bad_argument_is_named(name, value, error):
    with pytest.raises(error, match=f"^{name} "):
        linear(**{"x": torch.ones(2, 4), "weight": torch.ones(3, 4), name: value})


def test_a_freed_weight_is_refused():
    weight = torch.ones(3, 4)
    weight.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="no storage"):
        linear(torch.ones(2, 4), weight)


@pytest.fixture
def prefers(monkeypatch):
    """linear_is_faster on an imagined processor."""

    def ask(rows, weight, isa="avx2", **features):
        monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: features)
        linear_module._row_limit.cache_clear()
        with backends.use_on_cpu(backends.Backend(isa, None)):
            return linear_is_faster(rows, weight)

    yield ask
    linear_module._row_limit.cache_clear()


def test_is_faster_only_where_that_is_safe_to_say(prefers):
    weight = torch.ones(64, 128)
    assert prefers(20, weight) and prefers(20, weight.T) and prefers(20, torch.nn.Parameter(weight))
    assert prefers(160, weight, cpu_name="AMD EPYC") and not prefers(160, weight, cpu_name="Intel Xeon")
    assert not prefers(2048, weight, cpu_name="AMD EPYC") and not prefers(2048, weight.bfloat16(), "avx512")
    assert prefers(2048, weight, "avx512", cpu_name="AMD EPYC")
    assert not prefers(2048, weight, "avx512", cpu_name="Intel Xeon")
    assert prefers(2048, weight.bfloat16()) and prefers(1, weight.half(), avx512_bf16=True)
    assert not prefers(20, weight.bfloat16(), "avx512", avx512_bf16=True)
    assert not prefers(20, weight.half(), "avx512", amx_fp16=True)
    assert not prefers(20, weight, "portable") and not prefers(20, weight, "pytorch")
    others = weight.double(), weight[:, ::2], weight[0], weight.to("meta"), weight.to_sparse()
    assert not any(prefers(20, other) for other in (*others, weight.as_subclass(Doubled), None))
