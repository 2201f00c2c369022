"""Replaying a model's blocks from tapes on the CPU, under ``optimize=True``.

A block's tape holds all but its cache update and its attention, which change with the text's length and
are called afresh. A block that does anything else with that length, or that reads data in Python, is not
taped. Nor is one with hooks.
"""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle
from transformers.cache_utils import Cache

from steerx.hf import shared
from steerx.hf.cache import SharedLayer
from steerx.hf.fingerprint import is_customised, model_key
from steerx.hf.intercept import Handler, intercepting
from steerx.hf.linears import packed_versions, packing
from steerx.hf.structure import TextStack
from steerx.ops.tape import Pool, Recorder, Tape

Handlers = Sequence[tuple[nn.Module, Handler]]

_MAX_ROWS = 128  # beyond this, Python's share of the time is small
_SIGHTINGS = 2  # a shape is recorded when it has come this often
_MAX_SHAPES = 16  # for each block
_ATTENTION_MODULE = "transformers.integrations.sdpa_attention"  # its use of the length changes no result

_kept: weakref.WeakKeyDictionary[Any, _Tapes] = weakref.WeakKeyDictionary()
_in_use: ContextVar[dict[Any, _Tapes] | None] = ContextVar("steerx_tapes", default=None)


@contextmanager
def optimizing() -> Iterator[None]:
    """Inside the block, weights are packed and blocks are taped, or taken from an earlier block."""
    in_use: dict[Any, _Tapes] = {}
    token = _in_use.set(in_use)
    try:
        with packing():
            yield
    finally:
        _in_use.reset(token)
        _kept.update(in_use)


def with_tapes(stack: TextStack, handlers: Handlers) -> Handlers:
    """Handlers for forwards on a forked cache: inside `optimizing`, tapes that fall back on ``handlers``."""
    in_use = _in_use.get()
    if in_use is None or stack.device.type != "cpu" or torch.is_autocast_enabled("cpu"):
        return handlers
    if stack.model not in in_use:
        key = [model_key(stack), packed_versions(stack.model)]
        tapes = _kept.pop(stack.model, None)  # taken out, since another thread cannot share its buffers
        in_use[stack.model] = tapes if tapes and tapes.key == key else _Tapes(key, len(stack.blocks))
    # A block's own handlers are installed only when it really runs.
    outside, taped = dict(handlers), []
    for block, own in zip(stack.blocks, in_use[stack.model].blocks, strict=True):
        inside = [(module, outside.pop(module)) for module in block.modules() if module in outside]
        taped.append((block, partial(_run_block, own, _Plainness(block), inside)))
    return [*outside.items(), *taped]


def _run_block(
    tapes: _BlockTapes, plain: _Plainness, inside: Handlers, proceed: Handler, /, *args: Any, **kwargs: Any
) -> Any:
    def run(*args: Any, **kwargs: Any) -> Any:
        with intercepting(inside):
            return proceed(*args, **kwargs)

    return tapes.run(run, args, kwargs) if plain else run(*args, **kwargs)


class _Plainness:
    """Whether nothing but a block's own code runs in it. It is checked again when any hook is added."""

    def __init__(self, block: nn.Module) -> None:
        self._block, self._hooks_seen, self._plain = block, -1, False

    def __bool__(self) -> bool:
        if self._hooks_seen != RemovableHandle.next_id:
            self._hooks_seen = RemovableHandle.next_id
            everywhere = (
                nn.modules.module._global_forward_hooks or nn.modules.module._global_forward_pre_hooks
            )
            modules = self._block.modules()
            self._plain = not everywhere and not any(m.training or is_customised(m) for m in modules)
        return self._plain


class _Tapes:
    """A model's tapes. They hold its weights, but no reference to its modules."""

    def __init__(self, key: list[Any], depth: int) -> None:
        pool: Pool = {}
        self.key, self.blocks = key, [_BlockTapes(pool) for _ in range(depth)]


class _Arguments:
    """A block's arguments, sorted into what a tape copies in, what it looks up, and what must not change."""

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.tensors: list[Tensor] = []
        self.masks: list[Tensor] = []
        self.caches: list[Any] = []
        self.understood = True
        self.shape = (self._sort(args), tuple(kwargs), self._sort(tuple(kwargs.values())))

    def _sort(self, value: Any) -> Any:
        if type(value) is Tensor:
            if value.ndim == 4 and value.dtype == torch.bool:
                self.masks.append(value)
                return Ellipsis
            self.tensors.append(value)
            return value.shape, value.dtype
        if type(value) is tuple:
            return tuple(map(self._sort, value))
        if isinstance(value, Cache):
            self.caches.append(value)
            return Cache
        if value is None or type(value) in (bool, int, float, str):
            return type(value), value
        self.understood = False
        return None

    @property
    def tapeable(self) -> bool:
        simple = self.understood and len(self.caches) == 1 and len(self.masks) <= 1
        return simple and bool(self.tensors) and len(self.tensors[0]) <= _MAX_ROWS


class _BlockTapes:
    """One block's tapes, by the shape of its arguments. Each is recorded on one call, tried on the next."""

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._tapes: dict[Any, Tape] = {}
        self._untried: dict[Any, tuple[Tape, list[int]]] = {}  # with the cache layers that it writes
        self._sightings: Counter[Any] = Counter()
        self._now: list[_Arguments] = []  # of the call under way, for the steps that are called afresh

    def run(self, proceed: Handler, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        arguments = _Arguments(args, kwargs)
        shape = arguments.shape
        if not arguments.tapeable:
            return proceed(*args, **kwargs)
        if shape in self._tapes:
            return self._replay(self._tapes[shape], arguments)
        if shape in self._untried:
            # Compiled code from elsewhere can compute where no recorder sees it.
            tape, layers = self._untried.pop(shape)
            replayed = self._replay(tape, arguments)
            for index in layers:
                arguments.caches[0].layers[index].rewind()
            output = proceed(*args, **kwargs)
            if torch.equal(replayed, output):
                self._tapes[shape] = tape
            return output
        if shape in self._sightings or len(self._sightings) < _MAX_SHAPES:
            self._sightings[shape] += 1
        if self._sightings[shape] != _SIGHTINGS:
            return proceed(*args, **kwargs)
        recording = _Recording(arguments, self._now)
        output = recording.run(proceed, args, kwargs)
        if not recording.recorder.spoiled and type(output) is Tensor:
            with torch.inference_mode(False), torch.no_grad():  # its buffers outlive this call's mode
                self._untried[shape] = (
                    recording.recorder.tape(output, self._pool),
                    [*recording.written.values()],
                )
        return output

    def _replay(self, tape: Tape, arguments: _Arguments) -> Tensor:
        self._now.append(arguments)
        try:
            return tape(arguments.tensors)
        finally:
            self._now.clear()


class _Recording:
    """One call of a block, with its cache and its keys and values under watch."""

    def __init__(self, arguments: _Arguments, now: list[_Arguments]) -> None:
        self._arguments, self._now = arguments, now
        # Copies, so that no two share their memory.
        self._copies = [tensor.clone() for tensor in arguments.tensors]
        self.recorder = Recorder(self._copies, unreadable=arguments.masks)
        self.written: dict[tuple[shared.Packed, ...], int] = {}

    def run(self, proceed: Handler, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        copies = iter(self._copies)
        args = self._watched(args, copies)
        kwargs = {name: self._watched(value, copies) for name, value in kwargs.items()}
        with shared.watching(self._use), self.recorder.recording():
            return proceed(*args, **kwargs)

    # Not a closure: a recursive one is a cycle, which would keep the cache until the collector runs.
    def _watched(self, value: Any, copies: Iterator[Tensor]) -> Any:
        if type(value) is tuple:
            return tuple(self._watched(item, copies) for item in value)
        if isinstance(value, Cache):
            return _WatchedCache(value, self)
        is_input = type(value) is Tensor and not any(value is mask for mask in self._arguments.masks)
        return next(copies) if is_input else value

    def update(self, keys: Tensor, values: Tensor, index: int, *args: Any, **kwargs: Any) -> Any:
        cache = self._arguments.caches[0]
        with self.recorder.paused():
            result = cache.update(keys, values, index, *args, **kwargs)
        if isinstance(cache.layers[index], SharedLayer):
            self.written[tuple(cache.layers[index].packs)] = index
            self.recorder.note(partial(_write, self._now, index), keys, values)
        else:
            self.recorder.spoiled = True
        return result

    def _use(self, caller: str, func: Any, args: Any, kwargs: Any, proceed: Callable[[], Any]) -> Any:
        """Any operation on shared keys or values, reading their shape included."""
        self.recorder.spoiled |= caller != _ATTENTION_MODULE
        if func is not nn.functional.scaled_dot_product_attention:
            return proceed()
        with self.recorder.paused():
            result = proceed()
        self._note_attention(result, *args, **kwargs)
        return result

    def _note_attention(
        self, result: Tensor, query: Tensor, key: Any, value: Any, attn_mask: Any = None, **options: Any
    ) -> None:
        packs = tuple(getattr(tensor, "packed", None) for tensor in (key, value))
        index = self.written.get(packs)  # type: ignore[arg-type]
        masks = [mask.untyped_storage().data_ptr() for mask in self._arguments.masks]
        same_mask = masks == ([] if attn_mask is None else [attn_mask.untyped_storage().data_ptr()])
        if index is None or not same_mask or any(packed.copied for packed in packs if packed):
            self.recorder.spoiled = True
        else:
            self.recorder.note(partial(_attend, self._now, index, options.get("scale")), query, result=result)


class _WatchedCache:
    """Passes for the cache. Anything but an update may reveal its length, and so spoils the recording."""

    def __init__(self, cache: Any, recording: _Recording) -> None:
        self._cache, self._recorder, self.update = cache, recording.recorder, recording.update

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._cache)

    def __getattr__(self, name: str) -> Any:
        self._recorder.spoiled = True
        return getattr(self._cache, name)


def _write(now: list[_Arguments], index: int, keys: Tensor, values: Tensor) -> None:
    now[0].caches[0].layers[index].write(keys.clone(), values.clone())  # the tape reuses its buffers


def _attend(now: list[_Arguments], index: int, scale: float | None, query: Tensor) -> Tensor:
    keys, values = now[0].caches[0].layers[index].packs
    return shared.attend(query, keys, values, next(iter(now[0].masks), None), scale)
