"""From examples to hidden states, a batch at a time, and to sums over them that ranks can share."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from itertools import chain, islice
from operator import add
from typing import Any, TypeVar

import torch
from torch import Tensor

from steerx._support import ranks
from steerx.examples.encoding import Example
from steerx.hf.parallel import check_replicas
from steerx.hf.states import read_sites
from steerx.hf.structure import Site, text_stack
from steerx.hooks.edits import applied

T = TypeVar("T")

_SORTED_BATCHES = 32  # this many batches' texts are sorted by length together, to save padding
# An attention sink's state is tens to hundreds of times longer than the others, and says nothing of the text.
# There is one at position 0, and there can be more, as after a repeated first token or opening line breaks.
_SINK_LENGTH = 5  # times the usual length
_REFERENCE_TEXTS = 16  # the usual length is that in the first so many texts


@dataclass(frozen=True, eq=False)
class Batch:
    examples: list[Example]
    states: Tensor  # [sites, N, H]: those that are read of each example, one example after another
    owners: Tensor  # [N]: each state's place in `examples`
    columns: Tensor  # [N]: and its place in that example's ids

    def select(self, label: int, fold: int | None = None) -> tuple[int, Tensor]:
        """How many examples are of this class and fold, and their states ``[sites, n, H]``."""
        chosen = [example.label == label and fold in (None, example.fold) for example in self.examples]
        return sum(chosen), self.states[:, torch.tensor(chosen, device=self.owners.device)[self.owners]]

    def where(self, kept: Tensor) -> Batch:
        return Batch(self.examples, self.states[:, kept], self.owners[kept], self.columns[kept])

    def last(self) -> Batch:
        """With each example's last state alone."""
        ends = self.owners.new_tensor([len(example.ids) - 1 for example in self.examples])
        return self.where(self.columns == ends[self.owners])


@dataclass(frozen=True, eq=False)
class Reading:
    """One pass of a model over examples."""

    model: Any
    examples: Iterable[Example]
    sites: Sequence[Site]
    every_token: bool  # from an example's start on, or else its last alone
    batch_size: int
    keeps_sinks: bool = False  # without them, an example can be left with no state

    def batches(self) -> Iterator[Batch]:
        """The examples' states, in another order."""
        return self._batches(self._sorted())

    def total(self, summarise: Callable[[Iterator[Batch]], tuple[Any, ...]], group: Any) -> tuple[Any, ...]:
        """``summarise(batches)``: sums, which each rank of ``group`` makes of its share and all then add up.

        Every rank tokenises all examples. So all find the same faults in them, and the batches, on which
        rounding depends, are those of one process.
        """
        if group is None:
            return summarise(self.batches())
        check_replicas(self.model, group)
        sums: list[Any] = []
        digest = 0

        def noted(batch: list[Example]) -> list[Example]:
            nonlocal digest
            digest = hash((digest, *batch))
            return batch

        def read_share() -> int:
            found = summarise(self._batches(ranks.share(map(noted, self._sorted()), group)))
            sums.extend(part.cpu() if hasattr(part, "cpu") else part for part in found)
            return digest

        if len(set(ranks.together(read_share, group))) > 1:
            raise ValueError(
                "with group, every rank must pass all the examples, in the same order (so not as a set) and "
                "with the same settings; each then reads its share"
            )
        # One rank's at a time, since covariances are large.
        parts = (ranks.broadcast(tuple(sums), group, rank) for rank in range(group.size()))
        return reduce(lambda total, part: tuple(map(add, total, part)), parts)

    def total_and_spread(
        self, summarise: Callable[[Iterator[Batch]], tuple[Any, ...]], group: Any
    ) -> tuple[tuple[Any, ...], Tensor]:
        """`total`, and ``[sites]``: the root mean square distance of all the states from their mean."""

        def with_moments(batches: Iterator[Batch]) -> tuple[Any, ...]:
            width = text_stack(self.model).width
            sums = torch.zeros(len(self.sites), width, dtype=torch.float64, device="cpu")
            squares, count = sums.new_zeros(len(self.sites)), sums.new_zeros(())

            def noted(batch: Batch) -> Batch:
                sums.add_(batch.states.sum(dim=1, dtype=torch.float32).cpu())
                squares.add_(_lengths(batch.states).cpu().double().square().sum(dim=1))
                count.add_(len(batch.owners))
                return batch if self.every_token else batch.last()

            return *summarise(map(noted, batches)), sums, squares, count

        *totals, sums, squares, count = replace(self, every_token=True).total(with_moments, group)
        return tuple(totals), (squares / count - (sums / count).square().sum(dim=1)).clamp_min(0).sqrt()

    def _sorted(self) -> Iterator[list[Example]]:
        # Such a steering would act on whichever rows and padding a batch happens to have.
        if not all(steering.is_uniform for steering in applied(text_stack(self.model))):
            raise ValueError(
                "model is being steered at chosen positions or with a strength for each prompt, which "
                "examples do not have; read them outside that with block"
            )
        for window in _chunks(self.examples, _SORTED_BATCHES * self.batch_size):
            yield from _chunks(sorted(window, key=lambda example: len(example.ids)), self.batch_size)

    def _batches(self, chunks: Iterable[list[Example]]) -> Iterator[Batch]:
        read, first = map(self._read, chunks), []
        for pair in read:
            first.append(pair)
            if sum(len(batch.examples) for batch, _ in first) >= _REFERENCE_TEXTS:
                break
        if not first:
            return
        longest = _SINK_LENGTH * torch.cat([usual for _, usual in first], dim=1).median(dim=1).values
        for batch, _ in chain((first.pop(0) for _ in range(len(first))), read):
            kept = (_lengths(batch.states) <= longest[:, None]).all(dim=0)
            yield batch if self.keeps_sinks or kept.all() else batch.where(kept)

    def _read(self, examples: list[Example]) -> tuple[Batch, Tensor]:
        """The batch, and the median length of each example's states after position 0: ``[sites, B]``."""
        longest, width = len(examples[-1].ids), text_stack(self.model).width
        # Any id serves as padding, so the tokenizer needs no pad token.
        ids = torch.tensor([example.ids + (-1,) * (longest - len(example.ids)) for example in examples])
        states = read_sites(self.model, ids.clamp_min(0), ids >= 0, self.sites)
        if states.shape[-1] != width:  # OPT-350m projects its last states
            raise ValueError(
                f"site: the states at {self.sites[0]} have width {states.shape[-1]}, not the model's "
                f"{width}; choose a block's output"
            )
        later = ((ids >= 0) & (torch.arange(longest) > 0)).to(states.device)
        usual = _lengths(states).where(later, torch.nan).nanmedian(dim=2).values
        starts = torch.tensor([[e.start if self.every_token else len(e.ids) - 1] for e in examples])
        owners, columns = ((ids >= 0) & (torch.arange(longest) >= starts)).nonzero().to(states.device).T
        states = states[:, owners, columns]
        if not states.abs().amax().isfinite():
            example = examples[int(owners[~states.isfinite().all(dim=2).all(dim=0)][0])]
            raise ValueError(f"model gave NaN or infinite {states.dtype} states for {example}")
        return Batch(examples, states, owners, columns), usual


def _lengths(states: Tensor) -> Tensor:
    """In float32 at least, since half precision cannot hold a sink's."""
    dtype = torch.promote_types(states.dtype, torch.float32)
    lengths: Tensor = torch.linalg.vector_norm(states, dim=-1, dtype=dtype)
    return lengths


def _chunks(items: Iterable[T], size: int) -> Iterator[list[T]]:
    iterator = iter(items)
    while chunk := list(islice(iterator, size)):
        yield chunk
