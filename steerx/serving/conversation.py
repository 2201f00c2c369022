"""A conversation whose steering can change between turns, with the unsteered one beside it."""

from __future__ import annotations

from collections.abc import Generator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import count

from steerx.controls import Control
from steerx.serving.engine import Engine
from steerx.serving.jobs import Job, Update
from steerx.serving.sampling import Sampling
from steerx.text.chat import Chat, Message, with_system
from steerx.text.tokens import check_text


class Conversation:
    """Without ``chat``, each message is a text to continue, and nothing is remembered.

    The unsteered side goes on from its own answers where it wrote any, since steered ones would lead it.
    """

    def __init__(
        self, engine: Engine, sampling: Sampling, max_tokens: int, chat: bool, system: str | None = None
    ) -> None:
        self._engine, self._sampling, self._max_tokens, self._system = engine, sampling, max_tokens, system
        self._chat = Chat(engine.tokens) if chat else None
        self._seeds = count(sampling.seed or 0)
        self.turns: list[tuple[str, list[str]]] = []  # a message, its answer, and perhaps the unsteered one
        self.forgotten = 0  # the oldest turns, which no longer fit the model

    def clear(self) -> None:
        self.turns, self.forgotten = [], 0

    def answer(
        self, message: str, controls: Sequence[Control], compare: bool
    ) -> Generator[tuple[int, Update]]:
        """Updates of the answer (0) and, with ``compare``, of the unsteered one (1), from the same seed.

        If the caller stops early, the turn keeps what was written.
        """
        check_text("the message", message)
        sampling = replace(self._sampling, seed=next(self._seeds))
        sides = zip(self._prompts(message, 1 + compare), [controls, ()], strict=False)
        jobs = [
            partial(Job, ids, self._room(ids), controls=steering, sampling=sampling, chat=bool(self._chat))
            for ids, steering in sides
        ]
        answers = [""] * len(jobs)
        self.turns.append((message, answers))
        with closing(self._engine.follow(jobs)) as updates:
            for side, update in updates:
                answers[side] += update.text
                yield side, update

    def _room(self, prompt: Sequence[int]) -> int:
        positions = self._engine.stack.max_positions
        return min(self._max_tokens, positions - len(prompt)) if positions else self._max_tokens

    def _prompts(self, message: str, sides: int) -> list[list[int]]:
        for start in range(min(self.forgotten, len(self.turns)), len(self.turns) + 1):
            prompts = [self._prompt(message, self.turns[start:], side) for side in range(sides)]
            if min(map(self._room, prompts)) == self._max_tokens:
                break
        if min(map(self._room, prompts)) < 1:
            raise ValueError(
                f"the message fills all {self._engine.stack.max_positions} positions of the model"
            )
        self.forgotten = start if self._chat else 0
        return prompts

    def _prompt(self, message: str, turns: Sequence[tuple[str, list[str]]], side: int) -> list[int]:
        if self._chat is None:
            return self._engine.tokens.encode_raw(["\n\n".join(filter(None, [self._system, message]))])[0]
        messages: list[Message] = []
        for asked, answers in turns:
            answer = answers[-1 if side else 0]
            messages += [{"role": "user", "content": asked}, {"role": "assistant", "content": answer}]
        return self._chat.encode(with_system([*messages, {"role": "user", "content": message}], self._system))
