"""Undoing things in a way that Ctrl-C cannot leave half done.

A KeyboardInterrupt can arrive between any two lines, also those of a ``finally`` or an ``__exit__``.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from contextvars import ContextVar, copy_context
from functools import wraps
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")


def contained(function: Callable[P, T]) -> Callable[P, T]:
    """No context variable that ``function`` sets outlasts its call. The interpreter itself restores them."""

    @wraps(function)
    def run(*args: P.args, **kwargs: P.kwargs) -> T:
        return copy_context().run(function, *args, **kwargs)

    return run


@contextmanager
def finishing(undo: Callable[[], None]) -> Iterator[None]:
    """Call ``undo`` after the block, and again in case that was interrupted. It must bear repeating."""
    try:
        try:
            yield
        finally:
            undo()
    finally:
        undo()


@contextmanager
def setting(variable: ContextVar[T], value: T) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        with suppress(ValueError):  # an interrupted block is closed by the garbage collector, in any context
            variable.reset(token)


class Nested(ExitStack):
    """Several blocks as one.

    Unlike a generator, it does nothing when it is collected. So it can hold ``torch.no_grad``, whose late
    exit would switch off the gradients of whatever code was running by then.
    """

    def __init__(self, *blocks: AbstractContextManager[Any]) -> None:
        super().__init__()
        self._blocks = blocks

    def __enter__(self) -> Nested:
        try:
            for block in self._blocks:
                self.enter_context(block)
        except BaseException:
            self.close()
            raise
        return self
