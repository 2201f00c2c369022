"""The values of FUDGE, ARGS and RAD: a scorer's opinion of text + candidate."""

from __future__ import annotations

import math
import re
import weakref
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from steerx._support.limits import MAX_SCORED_TEXTS, check_limit
from steerx.candidates.rows import find_rows
from steerx.candidates.session import Session
from steerx.candidates.step import Step, checked_chunk_size
from steerx.ops import checks
from steerx.scorers.classifiers import CausalHead
from steerx.scorers.scorer import Scorer
from steerx.text import Message, parse_prompt, tokens_of
from steerx.text.following import Follower, Progress

_SPARE_TOKENS = 128  # a candidate can shorten a text: WordPiece makes one token of a word past 100 letters


class ScorerValue:
    """Brings each candidate to a scorer: as a token on the scorer's own cache if it can, else as text.

    A model's reasoning is left out, and all candidates in it have one value. Of an encoder-decoder, the
    scorer reads the output alone.

    A causal scorer with the generator's tokenization and no chat template reads token ids, in one forward a
    step. One with a chat template reads the conversation in its own template, where a prompt that is no chat
    is one user turn. Any other reads the decoded text without special tokens.

    - A prompt given as ``inputs_embeds`` needs ``include_prompt=False``, and so does an encoder-decoder whose
      scorer has a chat template.
    - An EOS candidate, like any special token or an id past the tokenizer, adds no text, and gets the score
      of the text as it stands. A cached classifier skips its own pad token and reads the rest.
    - Half a UTF-8 character reads as U+FFFD. A special token's name in the text, such as [SEP], stays text.
    - Past the scorer's limit the oldest tokens go. A cached scorer then reads its window again at each step.
      A function and a chat scorer get the whole text, so each step costs more than the last.
    - Equal texts are scored once, in forwards of at most 8,192 tokens (2,048 on a CPU).

    Args:
        tokenizer: the generating model's.
        include_prompt: False scores the response alone.
        chat: whether to use the scorer's chat template. By default, if it has one.
        chunk_size: the most texts in one call of the scorer, or candidates a row in one cached forward.
    """

    def __init__(
        self,
        tokenizer: Any,
        scorer: Scorer,
        *,
        include_prompt: bool = True,
        chat: bool | None = None,
        chunk_size: int | None = None,
    ) -> None:
        self._tokens = tokens_of(tokenizer)
        if not isinstance(scorer, Scorer):
            raise TypeError(f"scorer must be a steerx.Scorer, got {type(scorer).__name__}")
        checks.flag("include_prompt", include_prompt)
        checks.flag("chat", chat is not None and chat)
        model = scorer.model
        has_template = model is not None and bool(model.tokenizer.chat_template)
        if chat and not has_template:
            raise ValueError("chat=True needs a scorer whose tokenizer has a chat template")
        self.tokenizer, self.scorer, self.include_prompt = tokenizer, scorer, include_prompt
        self.chat = scorer.reads_chats if chat is None else chat
        self.chunk_size = checked_chunk_size(chunk_size)
        self.head: CausalHead | None = None
        if (
            model
            and include_prompt
            and not (self.chat or self._tokens.may_reason)
            and model.reads_ids_of(tokenizer)
        ):
            self.head = model.head

    def read(self, outputs: Tensor) -> Tensor:
        """The value ``[...]`` of the scorer's outputs ``[..., C]``."""
        raise NotImplementedError

    def limits(self) -> tuple[float, float]:
        return -math.inf, math.inf

    @property
    def bounds(self) -> tuple[float, float] | None:
        """See `steerx.decoding.pruning`. One cached forward scores all candidates, and can skip none."""
        return self.limits() if self.head is None else None

    def __call__(self, step: Step) -> Tensor:
        if self.include_prompt and not step.session.shows_prompt:
            raise ValueError(
                "the scorer cannot read a prompt that is not in input_ids; set include_prompt=False"
            )
        head = self.head
        if head is not None and step.input_ids.shape[1]:
            highest = step.input_ids.max().maximum(step.candidate_ids.max())
            if highest < head.stack.vocabulary:
                return self._from_cache(step, head)
        return self._from_text(step)

    def _from_cache(self, step: Step, head: CausalHead) -> Tensor:
        def read(states: Tensor) -> Tensor:
            return self.read(head.read(states))

        ids = step.candidate_ids
        values = step.session.score(head.stack, ids, head.site, read, self.chunk_size, truncate=True)
        unread = torch.isin(ids, ids.new_tensor(head.unread))
        if (unread & step.active).any():
            values = torch.where(unread, self._as_it_stands(step)[:, None], values)
        _notes(step.session)[self] = (step.input_ids, ids, values)
        return values

    def _as_it_stands(self, step: Step) -> Tensor:
        """Each text's own value ``[B]``: that of its last token as a candidate, one step ago."""
        if self in _notes(step.session):
            texts, ids, values = _notes(step.session)[self]
            if texts.shape[1] + 1 == step.input_ids.shape[1]:
                known, parents = find_rows(step.input_ids[:, :-1], texts)
                found, slots = ((step.input_ids[:, -1:] == ids[parents]) & known[:, None]).max(dim=1)
                if (found | ~step.active.any(dim=1)).all():
                    return values[parents, slots]
        assert self.scorer.model is not None
        return self.read(self.scorer.model.read_ids(_rows(step, 0, None))).to(step.input_ids.device)

    def _from_text(self, step: Step) -> Tensor:
        active, ids = step.on_cpu.active, step.on_cpu.candidate_ids
        rows, slots = active.nonzero(as_tuple=True)
        values = torch.zeros(active.shape, device=step.active.device)
        if not len(rows):
            return values
        check_limit(
            "for a scorer that reads text, a row's candidates (top_k or max_candidates)",
            int(active.sum(dim=1).max()),
            MAX_SCORED_TEXTS,
        )
        pairs = list(zip(rows.tolist(), ids[rows, slots].tolist(), strict=True))
        if self.chat or self._tokens.markers:
            scores = self._from_answers(step, pairs)
        else:
            prefixes = self._prefixes(step)
            texts = [self._tokens.decode([*prefixes[row], last]) for row, last in pairs]
            scores = self._score(texts, self.scorer.outputs)
        return values.index_put_((rows, slots), scores.to(values.device))

    def _from_answers(self, step: Step, pairs: list[tuple[int, int]]) -> Tensor:
        """The value of each row's answer with a candidate, and 0 where the answer has not begun."""
        prompts, progress = self._answers(step)
        answering = [at for at, (row, _) in enumerate(pairs) if progress[row].parts[-1] == "answer"]
        if not answering:
            return torch.zeros(len(pairs), device=step.active.device)
        items = [
            (prompts[row], progress[row].answer_with(last)) for row, last in (pairs[at] for at in answering)
        ]
        context: Callable[[tuple[int, ...]], Any] = _notes(step.session)[self, "context"]
        if self.chat:
            found = self._score(
                items, lambda some: self._read_chats([(context(p), text) for p, text in some])
            )
        else:
            found = self._score([context(prompt) + text for prompt, text in items], self.scorer.outputs)
        return found.new_zeros(len(pairs)).index_put_((torch.tensor(answering, device="cpu"),), found).float()

    def _answers(self, step: Step) -> tuple[list[tuple[int, ...]], list[Progress]]:
        notes = _notes(step.session)
        if (self, "follower") not in notes:
            notes[self, "follower"], notes[self, "context"] = Follower(self._tokens), cache(self._context)
        prompts = [tuple(ids) for ids in _rows(step, 0, step.prompt_length)]
        return prompts, notes[self, "follower"].follow(prompts, _rows(step, step.prompt_length, None))

    def _context(self, prompt: tuple[int, ...]) -> list[Message] | str:
        """What the scorer reads before the new text."""
        ids = prompt if self.include_prompt else ()
        if not self.chat and not self._tokens.may_reason:
            return self._tokens.decode(ids)
        messages = parse_prompt(self._tokens, ids)
        if messages[-1]["role"] != "assistant":
            messages.append({"role": "assistant", "content": ""})
        return messages if self.chat else "\n".join(message["content"] for message in messages).lstrip()

    def _read_chats(self, items: Sequence[tuple[list[Message], str]]) -> Tensor:
        assert self.scorer.model is not None
        return self.scorer.model.read_chats(
            [
                [*earlier, {**answer, "content": answer["content"] + text}]
                for (*earlier, answer), text in items
            ]
        )

    def _prefixes(self, step: Step) -> list[list[int]]:
        """What the candidates are appended to. It is found once a step, though a step may ask often."""
        notes, key = _notes(step.session), (self, "prefixes")
        if key not in notes or notes[key][0] is not step.input_ids:
            start = 0 if self.include_prompt else step.prompt_length
            notes[key] = step.input_ids, [self._ending(ids) for ids in _rows(step, start, None)]
        return list(notes[key][1])

    def _ending(self, ids: list[int]) -> list[int]:
        """Enough of a long text to fill the scorer, so that a step's cost stops growing with the text."""
        model = self.scorer.model
        if model is None or model.limit is None:
            return ids
        wanted = model.limit + _SPARE_TOKENS
        count = wanted + wanted // 4
        while 2 * count < len(ids):
            text = self._tokens.decode(ids[-count:])
            # How a word is split into tokens may depend on where it was cut, but the next word's does not.
            gap = re.search(r"\S \S", text)
            if gap and model.count_tokens(text[gap.end() - 1 :]) >= wanted:
                return ids[-count:]
            count *= 2
        return ids

    def _score(self, items: Sequence[Any], outputs: Callable[[Sequence[Any]], Tensor]) -> Tensor:
        """Values of ``items``, each distinct one scored once."""
        places = {item: index for index, item in enumerate(dict.fromkeys(items))}
        distinct, size = list(places), self.chunk_size or len(places)
        scores = torch.cat(
            [self.read(outputs(distinct[at : at + size])) for at in range(0, len(distinct), size)]
        )
        return scores[[places[item] for item in items]]


class ClassifierValue(ScorerValue):
    """FUDGE's value: ``log p(label | text + candidate)``, or with ``invert``, ``log(1 - p)``."""

    def __init__(self, tokenizer: Any, scorer: Scorer, *, invert: bool = False, **options: Any) -> None:
        checks.flag("invert", invert)
        super().__init__(tokenizer, scorer, **options)
        self.invert = invert

    def read(self, outputs: Tensor) -> Tensor:
        return self.scorer.readout.log_probability(outputs, self.invert)

    def limits(self) -> tuple[float, float]:
        return (
            super().limits() if self.scorer.readout.returns == "score" and not self.invert else (-math.inf, 0)
        )


class RewardValue(ScorerValue):
    """ARGS's value, the raw reward of text + candidate; with ``probability``, RAD's, which is in [0, 1]."""

    def __init__(self, tokenizer: Any, scorer: Scorer, *, probability: bool = False, **options: Any) -> None:
        checks.flag("probability", probability)
        super().__init__(tokenizer, scorer, **options)
        self.probability = probability

    def read(self, outputs: Tensor) -> Tensor:
        readout = self.scorer.readout
        return readout.probability(outputs) if self.probability else readout.reward(outputs)

    def limits(self) -> tuple[float, float]:
        return (0, 1) if self.probability and self.scorer.readout.returns != "score" else super().limits()


_session_notes: weakref.WeakKeyDictionary[Session, dict[Any, Any]] = weakref.WeakKeyDictionary()


def _notes(session: Session) -> dict[Any, Any]:
    """What values remember from one step to the next."""
    return _session_notes.setdefault(session, {})


def _rows(step: Step, start: int, stop: int | None) -> list[list[int]]:
    """Those columns of each row, without padding."""
    step = step.on_cpu
    ids = step.input_ids[:, start:stop].masked_fill(step.attention_mask[:, start:stop] == 0, -1)
    return [[token for token in row if token >= 0] for row in ids.tolist()]
