"""A matrix product for the few dozen rows of a steered decoding step."""

import functools
import math
from collections.abc import Iterator

import torch
from torch import Tensor

from steerx.ops import checks, trials
from steerx.ops.backends import backend_for
from steerx.ops.fields import DTYPE_CODES
from steerx.ops.trials import Launch, numbers

# Subclasses, such as quantised weights, need not hold their values where data_ptr() points.
_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
# With more rows, a BLAS has amortised its packing of the weights. On Zen 3 it draws level at about 200.
_FEW_ROWS, _FEW_ROWS_ON_AMD = 64, 192
_NATIVE_PRODUCTS = {
    torch.bfloat16: ("avx512_bf16", "amx_bf16", "avx_ne_convert"),
    torch.float16: ("avx512_fp16", "amx_fp16", "avx_ne_convert"),
}


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`x` [..., I] @ `weight`.T + `bias`, accumulated in float32. For inference only.

    `weight` [O, I] is read in place when either of its dimensions is contiguous. Other strides, devices,
    dtypes and tensor subclasses go to `torch.nn.functional.linear`.

    There is no packed copy to store or to go stale; each thread keeps about 800 KiB of scratch space. On one
    instruction set and weight layout, a row's result is the same to the bit, whatever the other rows and the
    number of threads. The kernel ignores autocast, and `torch.compile` does not trace it.
    """
    if not (is_plain(x) and is_plain(weight) and (bias is None or is_plain(bias))):
        return _definition(x, weight, bias)
    _check(x, weight, bias)
    launch = backend_for(x).launch
    if (
        not launch
        or x.dtype not in DTYPE_CODES
        or not x.numel()
        or not weight.numel()
        or 1 not in weight.stride()
    ):
        return _definition(x, weight, bias)
    return _kernel(launch, x, weight, bias)


def _kernel(launch: Launch, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    outputs, inputs = weight.shape
    output_stride, input_stride = weight.stride()
    out = x.new_empty(*x.shape[:-1], outputs)  # a tuple would take twice as long to parse
    layout = (output_stride, False) if input_stride == 1 else (input_stride, True)
    bias = None if bias is None else bias.contiguous()
    sizes = x.numel() // inputs, inputs, outputs
    launch("linear", (x.contiguous(), weight, bias, out, DTYPE_CODES[x.dtype], *sizes, *layout))
    return out


def linear_is_faster(rows: int, weight: Tensor) -> bool:
    """Whether to prefer `linear` to PyTorch's product for `rows` rows of x. False where that is in doubt."""
    if not is_plain(weight) or weight.dim() != 2 or 1 not in weight.stride():
        return False
    return 0 < rows <= _row_limit(backend_for(weight).name, weight.dtype)


def is_plain(tensor: Tensor) -> bool:
    """Whether a CPU kernel may read the tensor through its pointer and strides."""
    return (
        type(tensor) in _PLAIN_TYPES
        and tensor.is_cpu
        and tensor.layout is torch.strided
        and not tensor.is_nested
    )


def check_devices(**tensors: Tensor) -> None:
    """Check that the arguments are dense tensors on the first one's device."""
    first = next(iter(tensors.values()))
    for name, tensor in tensors.items():
        checks.dense(name, tensor)
        if tensor.device != first.device:
            raise ValueError(f"{name} must be on device {first.device}, got {tensor.device}")


@functools.cache
def _row_limit(backend: str, dtype: torch.dtype) -> float:
    if backend not in ("avx2", "avx512") or dtype not in DTYPE_CODES:
        return 0
    features = torch.cpu.get_capabilities()
    if dtype is torch.float32:
        if "AMD" not in features.get("cpu_name", ""):
            return _FEW_ROWS
        # On Zen 5, PyTorch's MKL has about half of this kernel's speed at any number of rows.
        return math.inf if backend == "avx512" else _FEW_ROWS_ON_AMD
    if any(map(features.get, _NATIVE_PRODUCTS[dtype])):
        return 0
    # With AVX-512, oneDNN has a blocked bfloat16 product. Otherwise PyTorch has no fast 16-bit one.
    return _FEW_ROWS if dtype is torch.bfloat16 and backend == "avx512" else math.inf


def _definition(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    check_devices(x=x, weight=weight, bias=weight if bias is None else bias)
    _check(x, weight, bias)
    with torch.no_grad():
        return torch.nn.functional.linear(x, weight, bias)


def _check(x: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    shape, dtype = weight.shape, weight.dtype
    if len(shape) != 2:
        raise ValueError(f"weight must have shape [outputs, inputs], got {list(shape)}")
    if not x.dim() or x.shape[-1] != shape[1]:
        raise ValueError(f"x must have shape [..., {shape[1]}], got {list(x.shape)}")
    if x.dtype is not dtype:
        raise TypeError(f"x must have the weight's dtype {dtype}, got {x.dtype}")
    if bias is not None and bias.shape != (shape[0],):
        raise ValueError(f"bias must have shape [{shape[0]}], got {list(bias.shape)}")
    if bias is not None and bias.dtype is not dtype:
        raise TypeError(f"bias must have the weight's dtype {dtype}, got {bias.dtype}")


def _samples(dtype: torch.dtype) -> Iterator[tuple[Tensor, ...]]:
    for weight in numbers(21, 37, dtype=dtype), numbers(37, 21, dtype=dtype).T:
        yield numbers(7, 37, dtype=dtype), weight, numbers(21, dtype=dtype)


trials.add("linear", _kernel, trials.in_float32(_definition), _samples)
