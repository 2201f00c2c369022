"""Sharing work among the ranks of a torch.distributed group. A group of None is this process alone."""

from __future__ import annotations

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
        gather((None, str(error) or repr(error)), group)
        raise
    results = gather((result, ""), group)
    for rank, (_, failure) in enumerate(results):
        if failure:
            raise RuntimeError(f"rank {rank} failed: {failure}")
    return [result for result, _ in results]
