"""Sharing work among the ranks of a torch.distributed group. A group of None is this process alone."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any, TypeVar

from torch import distributed

T = TypeVar("T")


def place(group: Any) -> tuple[int, int]:
    """This process's rank, and how many ranks there are."""
    if group is None:
        return 0, 1
    if not isinstance(group, distributed.ProcessGroup):
        raise TypeError(f"group must be a torch.distributed process group or None, got {group!r}")
    return group.rank(), group.size()


def share(items: Iterable[T], group: Any) -> Iterator[T]:
    """This rank's every n-th item."""
    rank, size = place(group)
    return islice(items, rank, None, size)


def gather(value: T, group: Any) -> list[T]:
    """Every rank's value, in rank order, on every rank."""
    values: list[Any] = [value] * place(group)[1]
    if group is not None:
        distributed.all_gather_object(values, value, group)
    return values


def together(work: Callable[[], T], group: Any) -> list[T]:
    """Every rank's result of ``work()``. An error on one rank is raised on all, so none is left waiting."""
    try:
        result = work()
    except Exception as error:
        gather((None, _portable(error)), group)
        raise
    results: list[tuple[T, Any]] = gather((result, None), group)
    for _, failure in results:
        if failure is not None:
            raise failure
    return [result for result, _ in results]


def on_first(work: Callable[[], T], group: Any) -> T:
    """Call ``work`` on the first rank alone. Every rank gets its result, or its error."""
    results: list[Any] = together(lambda: None if place(group)[0] else work(), group)
    return results[0]


def broadcast(value: T, group: Any, source: int = 0) -> T:
    """The ``value`` of the group's rank ``source``, on every rank."""
    box = [value]
    if group is not None:
        distributed.broadcast_object_list(box, group=group, group_src=source)
    return box[0]


def _portable(error: Exception) -> Exception:
    """The error for other ranks: of its own type if possible, so that all take the same except clause."""
    try:
        return pickle.loads(pickle.dumps(error))
    except Exception:  # it holds a lock or a local class, or its constructor takes other arguments
        return RuntimeError(f"another rank failed with {error!r}")
