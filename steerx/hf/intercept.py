"""Standing in for a module's call, in one thread, without changing the module.

Forward hooks cannot skip a call, fire in every thread, and travel with copies of the model. So a
gate goes in the slot that ``Module.compile`` uses: torch consults it first on every call, and leaves
it out of state dicts, deep copies and pickles. The gate is gone once its last handler is.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

# handler(proceed, *args, **kwargs), where proceed(*args, **kwargs) is the module's call, hooks included
Handler = Callable[..., Any]

_SLOT = "_compiled_call_impl"
_lock = threading.RLock()  # re-entrant: a finalizer may remove handlers in the middle of an install
_eager, _eager_users = ExitStack(), 0


class _Gate:
    __slots__ = ("call", "displaced", "handlers")

    def __init__(self, module: nn.Module) -> None:
        self.displaced = vars(module).get(_SLOT)
        self.call: Handler = self.displaced or module._call_impl
        self.handlers: tuple[tuple[int, Handler], ...] = ()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        call, this_thread = self.call, threading.get_ident()
        for thread, handler in self.handlers:
            if thread == this_thread:
                call = partial(handler, call)
        return call(*args, **kwargs)


def install(handlers: Iterable[tuple[nn.Module, Handler]]) -> Callable[[], None]:
    """Route this thread's calls of each module through its handler, until the result is called."""
    thread = threading.get_ident()
    installed: list[tuple[dict[str, Any], _Gate, tuple[int, Handler]]] = []

    def remove() -> None:
        with _lock:
            while installed:
                slots, gate, entry = installed.pop()
                gate.handlers = tuple(other for other in gate.handlers if other is not entry)
                if not gate.handlers and slots.get(_SLOT) is gate:
                    if gate.displaced is None:
                        del slots[_SLOT]
                    else:
                        slots[_SLOT] = gate.displaced

    try:
        with _lock:
            for module, handler in handlers:
                slots, entry = vars(module), (thread, handler)
                gate = slots.get(_SLOT)
                if not isinstance(gate, _Gate):
                    gate = _Gate(module)
                installed.append((slots, gate, entry))
                gate.handlers += (entry,)
                slots[_SLOT] = gate
    except BaseException:
        remove()
        raise
    return remove


def is_compiled(model: nn.Module) -> bool:
    """Whether any part of the model runs through ``torch.compile``."""
    for slots in map(vars, model.modules()):
        call = slots.get(_SLOT)
        if getattr(call, "displaced", call) or hasattr(slots.get("forward"), "_torchdynamo_orig_callable"):
            return True
    return False


@contextmanager
def uncompiled() -> Iterator[None]:
    """Run compiled code eagerly inside the block. A traced forward would bake in one step's handlers."""
    global _eager_users
    with _lock:  # the stance is global, so the last thread to leave restores it
        if not _eager_users:
            _eager.enter_context(torch.compiler.set_stance("force_eager"))
        _eager_users += 1
    try:
        yield
    finally:
        with _lock:
            _eager_users -= 1
            if not _eager_users:
                _eager.close()


@contextmanager
def intercepting(handlers: Iterable[tuple[nn.Module, Handler]]) -> Iterator[None]:
    remove = install(handlers)
    try:
        yield
    finally:
        remove()
