"""A device that keeps its values on the CPU, enforces CUDA's rules on devices, and counts host syncs.

It takes torch's slot for outside back ends, which cannot be given back. So `install` it in a process of its
own. Its ``type`` is not "cuda", so calls of ``torch.cuda`` stay untested.
"""

import copy
import sys
import weakref
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor
from torch.utils import backend_registration
from torch.utils._python_dispatch import return_and_correct_aliasing

import steerx

DEVICE = "mock:0"

_aten = torch.ops.aten
_COPIES = {_aten.copy_, _aten._to_copy}
_INDEXING = {_aten.index, _aten.index_put, _aten.index_put_, _aten._index_put_impl_}
_PRODUCTS = {_aten.mm, _aten.bmm, _aten.addmm, _aten.mv}
_READING = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_PACKAGES = (str(Path(steerx.__file__).parent), "/transformers/")
_libraries = []  # a library's kernels last as long as it does
_counters = []
_generators = weakref.WeakValueDictionary()  # an op is handed another Python object for the same generator


class Held(Tensor):
    """A tensor on the device. ``host`` has its values."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, host):
        layout = {"strides": host.stride(), "storage_offset": host.storage_offset(), "dtype": host.dtype}
        held = Tensor._make_wrapper_subclass(cls, host.shape, device=torch.device(DEVICE), **layout)
        held.host = host
        return held

    def __repr__(self):
        return f"Held({self.host})"

    def __format__(self, spec):
        return format(self.cpu(), spec)

    def __deepcopy__(self, memo):
        made = Held(copy.deepcopy(self.host, memo))
        return torch.nn.Parameter(made, self.requires_grad) if isinstance(self, torch.nn.Parameter) else made

    def tolist(self):
        return self.cpu().tolist()

    def untyped_storage(self):
        return self.host.untyped_storage()

    def data_ptr(self):
        return self.host.data_ptr()

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        if any(kind is not Held for kind in types):
            return NotImplemented
        with torch._C.DisableTorchFunction():
            return _run(func, args, kwargs or {})


def _run(func, args, kwargs):
    tensors = []

    def unwrap(tensor):
        tensors.append(tensor)
        return tensor.host if isinstance(tensor, Held) else tensor

    plain_args, options = _map(unwrap, args), {name: _map(unwrap, value) for name, value in kwargs.items()}
    _check(func, args, kwargs, tensors)
    target = kwargs.get("device")
    if target is not None and target.type != "mock":
        return func(*plain_args, **options)
    options.pop("device", None)
    if func is _aten.histc.default:  # CUDA's takes integers too
        return Held(func(plain_args[0].float(), *plain_args[1:], **options).to(args[0].dtype))
    result = func(*plain_args, **options)
    if not func._schema.is_mutable:
        return _map(Held, result)
    if torch.Tag.inplace_view in func.tags:
        return return_and_correct_aliasing(func, args, kwargs, args[0])
    given = {id(tensor.host if isinstance(tensor, Held) else tensor): tensor for tensor in tensors}
    return _map(lambda t: given[id(t)] if id(t) in given else Held(t), result)


def _map(function, value):
    if isinstance(value, list | tuple):
        return type(value)([_map(function, item) for item in value])
    return function(value) if isinstance(value, Tensor) else value


def _check(func, args, kwargs, tensors):
    """Raise where CUDA would, and count where it would make the host wait."""
    op, on_host = func.overloadpacket, [tensor for tensor in tensors if not isinstance(tensor, Held)]
    if op in _COPIES:
        target = args[0].device if op is _aten.copy_ else kwargs.get("device") or args[0].device
        if target.type == "cpu":
            _count("sync")
        elif on_host:
            _count("upload")
        return
    if op in _INDEXING:
        indices = [index for index in args[1] if index is not None]
        if not isinstance(args[0], Held) and any(isinstance(index, Held) for index in indices):
            raise RuntimeError(f"{func}: a CPU tensor cannot take indices that are on {DEVICE}")
        fills = len(indices) == 1 and len(args) > 2 and args[2].numel() == 1 and args[2].is_cpu
        for index in indices:
            if not isinstance(index, Held):
                _count("upload")
            elif index.dtype == torch.bool and not fills:
                _count("sync")
        on_host = [tensor for tensor in on_host if not any(tensor is index for index in indices)]
    elif _READING & set(func.tags) and kwargs.get("output_size") is None:
        _count("sync")
    written = kwargs.get("out", args[0]) if func._schema.is_mutable else None
    if any(tensor.ndim or tensor is written for tensor in on_host):
        found = [(str(tensor.device), list(tensor.shape)) for tensor in tensors]
        raise RuntimeError(f"{func}: expected all tensors to be on the same device, got {found}")
    if op in _PRODUCTS and not tensors[0].is_floating_point():
        raise RuntimeError(f"{func} is not implemented for integers on {DEVICE}")
    generator = kwargs.get("generator")
    if generator is not None and _generators.get(generator._cdata, generator).device.type == "cpu":
        raise RuntimeError(f"{func}: expected a generator on {DEVICE}, got one on the CPU")


class _Generator(torch.Generator):
    def __new__(cls, device="cpu"):
        generator = super().__new__(cls)
        generator.claimed = torch.device(device)
        _generators[generator._cdata] = generator
        return generator

    def __init__(self, device="cpu"):
        pass

    @property
    def device(self):
        return self.claimed


def install():
    backend_registration._setup_privateuseone_for_python_backend("mock")
    torch.mock.get_amp_supported_dtype = lambda: [torch.float16, torch.bfloat16]
    torch.Generator = _Generator
    library = torch.library.Library("aten", "IMPL")
    _libraries.append(library)
    for op in (_aten.empty.memory_format, _aten.empty_strided.default):
        library.impl(op, _factory(op), "PrivateUse1")
    library.impl(_aten._copy_from.default, _upload, "PrivateUse1")
    # These resize an empty result, which a `Held` cannot follow.
    for op in (_aten.arange.default, _aten.arange.start, _aten.arange.start_step, _aten.eye.default):
        library.impl(op, _factory(op), "PrivateUse1")
    for op in (_aten.randperm.default, _aten.randperm.generator, _aten.linspace.default):
        library.impl(op, _factory(op), "PrivateUse1")


def _upload(source, target, non_blocking=False):
    """``torch.tensor(..., device=)`` goes round ``__torch_dispatch__``."""
    _count("upload")
    target.host.copy_(source)
    return target


def _factory(op):
    return lambda *args, **kwargs: Held(op(*args, **{**kwargs, "device": torch.device("cpu")}))


@contextmanager
def counting():
    """Gives a Counter of ("sync" or "upload", the line of steerx or transformers that caused it)."""
    _counters.append(Counter())
    try:
        yield _counters[-1]
    finally:
        _counters.pop()


def _count(event):
    if not _counters:
        return
    frame = sys._getframe()
    while frame.f_back and not any(package in frame.f_code.co_filename for package in _PACKAGES):
        frame = frame.f_back
    package = frame.f_globals["__name__"]
    _counters[-1][event, f"{package}:{frame.f_lineno}"] += 1
