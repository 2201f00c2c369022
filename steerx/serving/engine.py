"""The embedded engine: one thread that writes a token of every running job in turn."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import nullcontext
from functools import partial
from queue import SimpleQueue
from typing import Any

from steerx.candidates.routes import trial
from steerx.hf.linears import packing
from steerx.hf.structure import evaluating, text_stack
from steerx.serving.batch import RowBatch
from steerx.serving.errors import RequestError
from steerx.serving.jobs import Deliver, Job, Update
from steerx.serving.limits import Limits
from steerx.serving.row import Row
from steerx.text.tokens import tokens_of

_PROMPT_TOKENS_A_ROUND = 1024  # after so many, running jobs get a token before more prompts are read
_FREE_PADDING = 4096  # cache slots; reading this many costs less than a second forward


class Engine:
    """Jobs join between two tokens, and leave when they end or are cancelled. Use it in a ``with`` block.

    Args:
        optimize: see `steerx.decode`.
    """

    def __init__(
        self, model: Any, tokenizer: Any, limits: Limits | None = None, optimize: bool = False
    ) -> None:
        self.stack, self.tokens, self.limits = text_stack(model), tokens_of(tokenizer), limits or Limits()
        ends = self.stack.model.generation_config.eos_token_id
        self._ends = frozenset([*(ends if isinstance(ends, list) else [ends]), tokenizer.eos_token_id]) - {
            None
        }
        self._optimize = optimize
        self._trial = trial(self.stack)  # kept, since one that fails would be run anew for every token
        self._batches: list[RowBatch] = []
        self._thread = threading.Thread(target=self._run, name="steerx engine")
        self._changed = threading.Condition()  # guards the next three
        self._waiting: dict[Job, None] = {}
        self._running: set[Job] = set()
        self._closed = False

    def __enter__(self) -> Engine:
        self._thread.start()
        return self

    def __exit__(self, *error: object) -> None:
        """Jobs that have not ended are dropped."""
        with self._changed:
            self._closed = True
            self._changed.notify()
        self._thread.join()

    @property
    def is_alive(self) -> bool:
        return self._thread.is_alive()

    def load(self) -> dict[str, int]:
        with self._changed:
            return {"running": len(self._running), "waiting": len(self._waiting)}

    def check_room(self, count: int) -> None:
        if sum(self.load().values()) + count > self.limits.batch + self.limits.queue:
            raise RequestError("the server is busy; try again shortly", status=429, code="queue_full")

    def submit(self, jobs: Sequence[Job]) -> None:
        """Take all of them, or raise."""
        with self._changed:
            if self._closed:
                raise RequestError("the engine has stopped", status=503)
            self.check_room(len(jobs))
            self._waiting.update(dict.fromkeys(jobs))
            self._changed.notify()

    def cancel(self, jobs: Iterable[Job]) -> None:
        """They cost nothing after the forward that is under way. Those that have ended are ignored."""
        with self._changed:
            for job in jobs:
                self._waiting.pop(job, None)
                self._running.discard(job)

    def follow(self, makers: Sequence[Callable[[Deliver], Job]]) -> Generator[tuple[int, Update]]:
        """Submit each ``maker(deliver)``, and wait for their updates, each with its job's index.

        A job's error is raised. Closing the generator cancels the jobs.
        """
        inbox: SimpleQueue[tuple[int, Update]] = SimpleQueue()
        jobs = [make(partial(lambda *item: inbox.put(item), at)) for at, make in enumerate(makers)]
        try:
            self.submit(jobs)
            unfinished = len(jobs)
            while unfinished:
                at, update = inbox.get()
                if update.error is not None:
                    raise update.error
                unfinished -= update.is_last
                yield at, update
        finally:
            self.cancel(jobs)

    def _run(self) -> None:
        try:
            with evaluating(self.stack.model), packing() if self._optimize else nullcontext():
                while self._has_work():
                    self._admit()
                    self._regroup()
                    self._batches = [after for batch in self._batches for after in self._step(batch)]
                    self._release()
        finally:
            with self._changed:
                self._closed = True
                left = [*self._running, *self._waiting]
                self.cancel(left)
            for job in left:
                job.deliver(Update(error=RequestError("the engine has stopped", status=503)))

    def _has_work(self) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self._closed or self._waiting or self._batches)
            return not self._closed

    def _admit(self) -> None:
        read = 0
        while read < _PROMPT_TOKENS_A_ROUND and (job := self._next_job()):
            read += len(job.prompt)
            try:
                batch = RowBatch(self.stack, self._trial, [Row(self.stack, self.tokens, self._ends, job)])
            except Exception as error:  # a control can fail in any way
                self.cancel([job])
                job.deliver(Update(error=error))
            else:
                self._batches += self._step(batch)
        self._release()

    def _next_job(self) -> Job | None:
        with self._changed:
            job = next(iter(self._waiting), None) if len(self._running) < self.limits.batch else None
            if job is not None:
                del self._waiting[job]
                self._running.add(job)
            return job

    def _release(self) -> None:
        """Stop the rows that were cancelled, and free the places of those that have ended."""
        with self._changed:
            for row in (row for batch in self._batches for row in batch.rows):
                row.done |= row.job not in self._running
                if row.done:
                    self._running.discard(row.job)
        self._batches = [batch for batch in self._batches if batch.live]

    def _regroup(self) -> None:
        groups: list[list[RowBatch]] = []
        for batch in self._batches:
            group = next((group for group in groups if _fit_together([*group, batch])), None)
            if group is None:
                groups.append([batch])
            else:
                group.append(batch)
        self._batches = [batch for group in groups for batch in self._joined(group)]

    def _joined(self, group: list[RowBatch]) -> list[RowBatch]:
        if len(group) == 1 and group[0].live == group[0].rows:
            return group
        try:
            return [RowBatch.of(group)]
        except Exception:
            return self._apart(group)

    def _step(self, batch: RowBatch) -> list[RowBatch]:
        try:
            batch.step()
        except Exception as error:
            if len(batch.rows) > 1:
                return self._apart([batch])
            batch.rows[0].fail(error)
        return [batch]

    def _apart(self, batches: list[RowBatch]) -> list[RowBatch]:
        """After a failure each row goes on alone, from its tokens, so that only its cause fails again."""
        rows = [row for batch in batches for row in batch.live]
        logging.getLogger("steerx").warning("a batch failed, so its rows go on one by one", exc_info=True)
        for row in rows:
            row.lane = None
        return [RowBatch(self.stack, self._trial, [row]) for row in rows]


def _fit_together(batches: list[RowBatch]) -> bool:
    """One long text must not make every short one as long."""
    lengths = [row.length for batch in batches for row in batch.live]
    padding = max(lengths) * len(lengths) - sum(lengths)
    lanes = {batch.lane for batch in batches}
    return len(lanes) == 1 and None not in lanes and padding <= max(_FREE_PADDING, sum(lengths))
