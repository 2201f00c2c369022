"""The CPU's counterpart of a CUDA graph: a function's tensor operations, replayed without its Python.

On a few dozen rows, most of a layer's time outside its matrix products is Python, views and allocation.
A tape drops all three: each remaining operation is bound to fixed buffers.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from steerx.ops.backends import launch_observer
from steerx.ops.capture import needs_host

_aten = torch.ops.aten
_ALLOCATIONS = (_aten.new_empty, _aten.empty, _aten.empty_like)
_COPIES = (_aten._to_copy, _aten.clone)
_UNREPEATABLE = {torch.Tag.nondeterministic_seeded, torch.Tag.inplace_view}

Pool = dict[tuple[int, int], torch.UntypedStorage]  # (bytes, number): shared by tapes that run in turn


@dataclass(frozen=True, eq=False)
class _Operation:
    function: Any
    args: Any
    kwargs: dict[str, Any]
    result: Any = None  # tensors that a replay has to fill with what the function returns


@dataclass(frozen=True, eq=False)
class Tape:
    inputs: list[Tensor | None]  # None for one that nothing reads
    steps: list[Callable[[], Any]]
    output: Tensor

    def __call__(self, inputs: Sequence[Tensor]) -> Tensor:
        for buffer, tensor in zip(self.inputs, inputs, strict=True):
            if buffer is not None:
                buffer.copy_(tensor)
        for step in self.steps:
            step()
        return self.output.clone()


class Recorder(TorchDispatchMode):
    """Runs code as usual, and notes its operations. ``spoiled`` tells that they cannot stand for it."""

    def __init__(self, inputs: Sequence[Tensor], unreadable: Sequence[Tensor] = ()) -> None:
        super().__init__()
        self.spoiled = False
        self._inputs = inputs
        self._unreadable = set(map(_memory, unreadable))
        self._operations: list[_Operation] = []
        self._made = {_memory(tensor): tensor for tensor in inputs}  # kept alive, so no address comes twice

    @contextmanager
    def recording(self) -> Iterator[None]:
        with _observing(self.note), _DirectReads(self), self:
            yield

    @contextmanager
    def paused(self) -> Iterator[None]:
        with _observing(None), _disable_current_modes():
            yield

    def note(self, function: Any, *args: Any, result: Any = None) -> None:
        """Have replays call ``function(*args)``, and put what it returns in ``result``."""
        self._add(_Operation(function, args, {}, result))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        given, made = _tensors((args, kwargs)), _tensors(result)
        if (
            types
            or _UNREPEATABLE & set(func.tags)
            or needs_host(func, args, given + made, torch.device("cpu"))
        ):
            self.spoiled = True
        elif func._schema.is_mutable:
            self._add(_Operation(func, args, kwargs or {}))
        elif func.overloadpacket in _ALLOCATIONS:
            self._made[_memory(result)] = result
        elif not set(map(_memory, made)) <= set(map(_memory, given)):  # a view stays valid without a replay
            self._add(_Operation(func, args, kwargs or {}, result))
        return result

    def _add(self, operation: _Operation) -> None:
        given = set(map(_memory, _tensors((operation.args, operation.kwargs))))
        made = {_memory(tensor): tensor for tensor in _tensors(operation.result)}
        self.spoiled |= bool(given & self._unreadable or given & made.keys())
        self._made.update(made)
        self._operations.append(operation)

    def tape(self, output: Tensor, pool: Pool) -> Tape:
        """The operations, moved onto ``pool``'s buffers."""
        storages = self._plan(output, pool)

        def moved(tensor: Tensor) -> Tensor:
            storage = storages.get(_memory(tensor))
            layout = () if storage is None else (tensor.storage_offset(), tensor.shape, tensor.stride())
            return tensor if storage is None else tensor.new_empty(0).set_(storage, *layout)

        steps = []
        for operation in self._operations:
            parts = tree_map_only(Tensor, moved, (operation.args, operation.kwargs, operation.result))
            steps.append(_binder(operation)(*parts))
        return Tape(
            [moved(x) if _memory(x) in storages else None for x in self._inputs], steps, moved(output)
        )

    def _plan(self, output: Tensor, pool: Pool) -> dict[int, torch.UntypedStorage]:
        """A buffer for each tensor made, reused once it is dead, so that they all stay in the cache."""
        uses = [_tensors((op.args, op.kwargs, op.result)) for op in self._operations] + [[output]]
        last_use = {_memory(tensor): index for index, tensors in enumerate(uses) for tensor in tensors}
        uses[0] = [x for x in self._inputs if _memory(x) in last_use] + uses[0]
        places: dict[int, tuple[int, int]] = {}
        free: dict[int, list[int]] = defaultdict(list)
        taken: Counter[int] = Counter()
        for index, tensors in enumerate(uses):
            own = dict.fromkeys(key for key in map(_memory, tensors) if key in self._made)
            for key in (key for key in own if key not in places):
                size = self._made[key].untyped_storage().nbytes()
                taken[size] += not free[size]
                places[key] = size, free[size].pop() if free[size] else taken[size]
            for size, number in (places[key] for key in own if last_use[key] == index):
                free[size].append(number)
        for place in set(places.values()) - pool.keys():
            pool[place] = torch.UntypedStorage(place[0])
        return {key: pool[place] for key, place in places.items()}


class _DirectReads(TorchFunctionMode):
    """Spoils a recording at the ways to read a CPU tensor that pass no dispatcher."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._recorder.spoiled |= func in (Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.__dlpack__)
        return func(*args, **(kwargs or {}))


def _binder(operation: _Operation) -> Callable[[Any, Any, Any], Callable[[], Any]]:
    """The cheapest way to repeat an operation, as a function of its arguments and result."""
    function, packet = operation.function, getattr(operation.function, "overloadpacket", None)
    if operation.result is None:
        return lambda args, kwargs, _: partial(function, *args, **kwargs)
    if packet in _COPIES:
        return lambda args, _, result: partial(result.copy_, args[0])
    if packet is not None and isinstance(operation.result, Tensor):
        # torch's own bindings are faster than the operator's, and most take the same arguments.
        name = packet.__name__
        direct = getattr(torch._C._VariableFunctions, name, None) or getattr(torch._C._nn, name, None)
        if direct is not None and _agree(direct, operation):
            return lambda args, kwargs, result: partial(direct, *args, **kwargs, out=result)
    return lambda args, kwargs, result: partial(_fill, _tensors(result), partial(function, *args, **kwargs))


def _agree(direct: Any, operation: _Operation) -> bool:
    expected = operation.function(*operation.args, **operation.kwargs)
    with suppress(TypeError, RuntimeError):
        return torch.equal(
            direct(*operation.args, **operation.kwargs, out=torch.empty_like(expected)), expected
        )
    return False


def _fill(results: list[Tensor], function: Callable[[], Any]) -> None:
    made = function()
    for result, tensor in zip(results, [made] if isinstance(made, Tensor) else _tensors(made), strict=True):
        result.copy_(tensor)


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _memory(tensor: Tensor) -> int:
    """Equal for a tensor and its views."""
    plain = tensor.layout is torch.strided and type(tensor) in (Tensor, torch.nn.Parameter)
    return tensor.untyped_storage()._cdata if plain else id(tensor)


@contextmanager
def _observing(observer: Any) -> Iterator[None]:
    token = launch_observer.set(observer)
    try:
        yield
    finally:
        launch_observer.reset(token)
