"""One job under way: its tokens, its controls, its random numbers and its text."""

from __future__ import annotations

import secrets
from collections.abc import Hashable
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor

from steerx.candidates.current import give_states
from steerx.candidates.prefix import Prefix
from steerx.candidates.session import Session
from steerx.controls import attached
from steerx.decoding.loop import choose
from steerx.decoding.seeds import generator_of
from steerx.hf.structure import TextStack
from steerx.serving.errors import RequestError
from steerx.serving.jobs import Finish, Job, Update
from steerx.serving.sampling import bans
from steerx.serving.stops import Stops
from steerx.text.replies import Detokenizer, Reply, ReplyDecoder
from steerx.text.tokens import Tokens


class Row:
    """Its controls are attached to its prompt alone, so they need know nothing of other requests."""

    def __init__(self, stack: TextStack, tokens: Tokens, ends: frozenset[int], job: Job) -> None:
        self.job, self.ids = job, torch.tensor([job.prompt], device=stack.device)
        try:
            self.call = attached(job.controls, stack.model, self.ids, torch.ones_like(self.ids))
        except ValueError as error:  # a control refuses this strength or this prompt
            raise RequestError(str(error), "model") from error
        self.done = False
        # Rows share a batch only with those of their lane. With None, a row has a batch to itself.
        self.lane: Hashable | None = ()
        if stack.rescales_after and len(job.prompt) + job.max_tokens >= stack.rescales_after:
            self.lane = None  # it would change the rotary frequencies of every row in its forward

        config = stack.model.generation_config
        sampling = job.sampling.settled(config)
        self.penalties = sampling.penalties(len(job.prompt)) + bans(config, len(job.prompt), stack.device)
        # The batch runs these together with other rows', and the row runs the rest.
        self.joinable: list[Any] = list(takewhile(_join_key, self.call.processors))
        self._processors = self.call.processors[len(self.joinable) :]
        self._samples = not sampling.is_greedy
        self.session = Session(len(job.prompt), [*self._processors, *sampling.warpers()], stack.model)
        seed = secrets.randbits(64) if sampling.seed is None else sampling.seed
        self.session.generator = generator_of(seed, stack.device)

        self._ends, self._stops = ends, Stops(job.stop)
        self._decoder = ReplyDecoder(tokens, job.prompt) if job.chat else Detokenizer(tokens, job.prompt)

    @property
    def length(self) -> int:
        return self.ids.shape[1]

    @property
    def is_steady(self) -> bool:
        """Whether every token after the prompt is edited alike, and so its candidates as its last token."""
        return all(isinstance(each.positions, str) and each.where is None for each in self.call.steerings)

    def needs_candidates(self) -> None:
        """Its joinable processors run the model on K tokens, which rows without them should not pay for."""
        if self.lane == ():
            self.lane = tuple(map(_join_key, self.joinable)) if self.is_steady else None

    def write(self, scores: Tensor, states: Tensor, prefix: Prefix | None) -> None:
        """Choose a token from ``scores [1, V]`` and deliver its text. ``prefix`` holds this row alone."""
        try:
            token = self._choose(scores, states, prefix)
            self.ids = torch.cat([self.ids, token[:, None]], dim=1)
            self._deliver(int(self.session.faults.fetch(token)[0]))
        except Exception as error:  # a control can fail in any way, and only its own request may suffer
            self.fail(error)

    def fail(self, error: Exception) -> None:
        self.done = True
        self.job.deliver(Update(error=error))

    def _choose(self, scores: Tensor, states: Tensor, prefix: Prefix | None) -> Tensor:
        session = self.session
        session.prefix = prefix
        session.begin_step(self.ids, None)
        session.faults.awaited = True
        if not self._processors:
            return choose(session, scores, self._samples)[0]
        give_states(session, states)
        with self.call.editing(), session.driving():
            token = choose(session, scores, self._samples)[0]
        if prefix is not None and prefix.tried is not None:
            self.lane = None  # the forward over its candidates is its next step too
        return token

    def _deliver(self, token: int) -> None:
        count, ended = self.length - len(self.job.prompt), token in self._ends
        last = ended or count == self.job.max_tokens
        new = self._decoder.feed([] if ended else [token], last)
        reply = Reply(new) if isinstance(new, str) else new
        text = self._stops.feed(reply.text, last)
        finish: Finish | None = "stop" if ended or self._stops.found else "length" if last else None
        if text or reply.reasoning or finish:
            self.done = finish is not None
            self.job.deliver(Update(text, reply.reasoning, count, finish))


def _join_key(processor: Any) -> Any:
    return getattr(processor, "join_key", None)
