"""Which callers a ``with`` block steers: the one that opened it, and the work that it starts meanwhile.

A context variable tells callers apart, whether they are threads or asyncio tasks. Python hands none to a new
thread or to a pool's job. So while a block is open, ``Thread.start`` and ``ThreadPoolExecutor.submit`` are
wrapped to hand on this one. For a caller outside any block, they do just what they did.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial, wraps
from typing import Any

from steerx._support.cleanup import finishing, setting

_holds: ContextVar[tuple[_Hold, ...]] = ContextVar("steerx_holds", default=())
_lock = threading.RLock()
_inherited: set[Reach] = set()  # those that new threads take over
_wrapped: dict[tuple[type, str], Any] = {}


class Reach:
    """The callers of one block. ``undo`` runs when the last of them has finished, and must bear repeating.

    Args:
        this_thread: as in `SteeringVector.apply`.
    """

    def __init__(self, this_thread: bool | None, undo: Callable[[], None]) -> None:
        self.handed_on = False  # whether it has started a thread or a job
        self._this_thread, self._undo = this_thread, undo
        self._thread, self._opener = threading.get_ident(), _Hold(self)
        self._live: set[_Hold] = set()

    @contextmanager
    def opened(self) -> Iterator[None]:
        with finishing(self._opener.release):
            with _lock:
                self._live.add(self._opener)
                if not self._this_thread:
                    _inherited.add(self)
                    _wrap_starters()
            _holds.set((*_holds.get(), self._opener))
            yield

    def has_caller(self) -> bool:
        """Whether the code that is running is one of its callers."""
        if self._this_thread is False and self._opener in self._live:
            return True
        if self._this_thread and self._thread != threading.get_ident():
            return False
        return not self._live.isdisjoint(_holds.get())

    def run(self, work: Callable[[], Any]) -> Any:
        """Do a caller's ``work`` to its end, even if the block ends first."""
        return _run_holding(self._extend(), work)

    def _extend(self) -> list[_Hold]:
        with _lock:
            holds = [_Hold(self)] if self._live else []
            self._live.update(holds)
        return holds

    def _release(self, hold: _Hold) -> None:
        with _lock:
            self._live.discard(hold)
            if self._live:
                return
            _inherited.discard(self)
            if not _inherited:
                _unwrap_starters()
        self._undo()


class _Hold:
    """One caller's share of a `Reach`."""

    def __init__(self, reach: Reach) -> None:
        self.reach = reach

    def release(self) -> None:
        self.reach._release(self)
        _holds.set(tuple(hold for hold in _holds.get() if hold in hold.reach._live))


def _hand_on() -> list[_Hold]:
    reaches = {hold.reach for hold in _holds.get() if hold in hold.reach._live} & _inherited
    for reach in reaches:
        reach.handed_on = True
    return [hold for reach in reaches for hold in reach._extend()]


def _release(holds: Sequence[_Hold]) -> None:
    for hold in holds:
        hold.release()


def _run_holding(holds: Sequence[_Hold], work: Callable[[], Any]) -> Any:
    with finishing(partial(_release, holds)):
        _holds.set((*_holds.get(), *holds))
        return work()


def _start(start: Callable[..., None], thread: threading.Thread) -> None:
    # The first progress bar starts a thread that never ends, and would keep the hooks on the model.
    holds = [] if type(thread).__module__.startswith("tqdm.") else _hand_on()
    if not holds:
        return start(thread)
    work = thread.run

    def run() -> None:
        del vars(thread)["run"]
        _run_holding(holds, work)

    vars(thread)["run"] = run
    try:
        with setting(_holds, ()):  # where threads copy their starter's context, they get these holds alone
            start(thread)
    except Exception:
        _release(holds)
        raise


def _submit(submit: Callable[..., Future[Any]], pool: Any, job: Any, /, *args: Any, **kwargs: Any) -> Any:
    holds = _hand_on()
    if not holds:
        return submit(pool, job, *args, **kwargs)
    try:
        with setting(_holds, ()):  # a worker that starts now will serve other callers too
            future = submit(pool, _run_holding, holds, partial(job, *args, **kwargs))
    except Exception:
        _release(holds)
        raise
    future.add_done_callback(lambda _: _release(holds))  # a cancelled job never runs
    return future


def _wrap_starters() -> None:
    for owner, name, handler in (
        (threading.Thread, "start", _start),
        (ThreadPoolExecutor, "submit", _submit),
    ):
        if getattr(owner, name) is not _wrapped.get((owner, name)):
            _wrapped[owner, name] = _wrapper(handler, getattr(owner, name))
            setattr(owner, name, _wrapped[owner, name])


def _wrapper(handler: Callable[..., Any], method: Callable[..., Any]) -> Callable[..., Any]:
    return wraps(method)(lambda *args, **kwargs: handler(method, *args, **kwargs))


def _unwrap_starters() -> None:
    for (owner, name), wrapper in _wrapped.items():
        if getattr(owner, name) is wrapper:  # else someone has wrapped it in turn, and it stays, idle
            setattr(owner, name, wrapper.__wrapped__)
