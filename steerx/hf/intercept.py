"""Standing in for a module's call, or for one of its methods, without changing what the module is.

Forward hooks cannot skip a call, fire for every caller, and travel with copies of the model. So a gate goes
among the module's own attributes, where it hides the method. For a call, that is the slot which
``Module.compile`` uses. A gate passes on every call that no handler wants, and goes with its last handler.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, partial
from typing import Any

import torch
from torch import nn

from steerx._support.cleanup import finishing

# handler(proceed, *args, **kwargs), where proceed(*args, **kwargs) is what it stands in for
Handler = Callable[..., Any]

CALL = "_compiled_call_impl"  # the module's whole call, hooks included
_lock = threading.RLock()  # re-entrant: a finalizer may remove handlers in the middle of an install
_active: ContextVar[tuple[Interception, ...]] = ContextVar("steerx_interceptions", default=())


class _Gate:
    """Compiled code would bake in one step's handlers, so a gate leads to the uncompiled method."""

    def __init__(self, module: nn.Module, name: str) -> None:
        self.module, self.name, self.displaced = module, name, vars(module).get(name)
        self.entries: tuple[tuple[Interception, Handler], ...] = ()
        # inspect.signature, which generate applies to the model's methods, follows this name.
        self.__wrapped__ = module._call_impl if name == CALL else _uncompiled(getattr(module, name))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        call, active = self.__wrapped__, _active.get()
        for owner, handler in self.entries:
            if owner.shared or owner in active:
                call = partial(handler, call)
        return call(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the model gets the plain method."""
        if self.displaced is not None:
            return partial, (self.displaced,)
        return getattr, (self.module, self.name)


class _ForwardGate(_Gate):
    """Code that was compiled around the module notices a new ``forward``, and stops tracing there."""

    def __init__(self, module: nn.Module, name: str) -> None:
        super().__init__(module, name)
        self._eager_call = _eager_call()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._eager_call(self, *args, **kwargs)


@cache
def _eager_call() -> Handler:
    """Made at first use, since it imports the compiler."""
    call: Handler = torch.compiler.disable(_Gate.__call__)
    return call


class Interception:
    """Handlers that come and go together. They serve every caller if ``shared``."""

    def __init__(self, shared: bool = False) -> None:
        self.shared = shared
        self._gates: list[_Gate] = []

    def add(self, handlers: Iterable[tuple[nn.Module, Handler]], name: str = CALL) -> None:
        """Route each module's call, or its method ``name``, through its handler."""
        with _lock:
            for module, handler in handlers:
                gate = vars(module).get(name)
                if not isinstance(gate, _Gate):
                    gate = (_ForwardGate if name == "forward" else _Gate)(module, name)
                self._gates.append(gate)
                gate.entries += ((self, handler),)
                vars(module)[name] = gate

    def uncompile(self, modules: Iterable[tuple[nn.Module, str]]) -> None:
        """Run these results of `compiled_parts` eagerly."""
        for module, name in modules:
            self.add([(module, _pass_on)], name)

    def remove(self) -> None:
        """It can be repeated, and then finishes what an interrupt left."""
        if self in (active := _active.get()):
            _active.set(tuple(other for other in active if other is not self))
        with _lock:
            while self._gates:
                gate = self._gates[-1]
                gate.entries = tuple([entry for entry in gate.entries if entry[0] is not self])
                slots = vars(gate.module)
                if not gate.entries and slots.get(gate.name) is gate:
                    if gate.displaced is None:
                        del slots[gate.name]
                    else:
                        slots[gate.name] = gate.displaced
                self._gates.pop()


@contextmanager
def intercepting(
    handlers: Iterable[tuple[nn.Module, Handler]], compiled: Iterable[tuple[nn.Module, str]] = ()
) -> Iterator[None]:
    """A block in which this caller's calls of each module go through its handler.

    Use it in a `contained` function: then no interrupt can leave a handler acting.
    """
    interception = Interception()
    with finishing(interception.remove):
        interception.uncompile(compiled)
        interception.add(handlers)
        _active.set((*_active.get(), interception))
        yield


def own_attribute(module: nn.Module, name: str) -> Any:
    """What someone other than steerx has set on the module under that name, or None."""
    found = vars(module).get(name)
    return found.displaced if isinstance(found, _Gate) else found


def compiled_parts(model: nn.Module) -> list[tuple[nn.Module, str]]:
    """The modules whose call or ``forward`` is a product of ``torch.compile``, with that attribute's name."""
    return [
        (module, name)
        for module in model.modules()
        for name in (CALL, "forward")
        if name in vars(module) and hasattr(own_attribute(module, name), "_torchdynamo_orig_callable")
    ]


def _uncompiled(method: Any) -> Any:
    compiled = hasattr(method, "_torchdynamo_orig_callable")
    return torch._dynamo.eval_frame.innermost_fn(method) if compiled else method


def _pass_on(proceed: Handler, /, *args: Any, **kwargs: Any) -> Any:
    return proceed(*args, **kwargs)
