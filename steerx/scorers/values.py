"""The values of FUDGE, ARGS and RAD: a scorer's opinion of text + candidate."""

from __future__ import annotations

import math
import re
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from steerx._support.arguments import check_tokenizer
from steerx._support.limits import MAX_SCORED_TEXTS, check_limit
from steerx.candidates.rows import find_rows
from steerx.candidates.session import Session
from steerx.candidates.step import Step, checked_chunk_size
from steerx.ops import checks
from steerx.scorers.classifiers import CausalHead
from steerx.scorers.prefix_scorer import PrefixScorer
from steerx.scorers.scorer import Scorer
from steerx.text import Message, parse_prompt

_SPARE_TOKENS = 128  # a candidate can shorten a text: WordPiece makes one token of a word past 100 letters


class ScorerValue:
    """Brings each candidate to a scorer: as a token on the scorer's own cache if it can, else as text.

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
        check_tokenizer(tokenizer)
        if not isinstance(scorer, Scorer):
            raise TypeError(f"scorer must be a steerx.Scorer, got {type(scorer).__name__}")
        checks.flag("include_prompt", include_prompt)
        checks.flag("chat", chat is not None and chat)
        model = scorer.model
        has_template = model is not None and bool(model.tokenizer.chat_template)
        if chat and not has_template:
            raise ValueError("chat=True needs a scorer whose tokenizer has a chat template")
        self.tokenizer, self.scorer, self.include_prompt = tokenizer, scorer, include_prompt
        self.chat = has_template and not isinstance(model, PrefixScorer) if chat is None else chat
        self.chunk_size = checked_chunk_size(chunk_size)
        self.head: CausalHead | None = None
        if model and include_prompt and not self.chat and model.reads_ids_of(tokenizer):
            self.head = model.head
        self._tokens = len(tokenizer)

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
            highest = max(step.input_ids.max().item(), step.candidate_ids.max().item())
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
        rows, slots = step.active.nonzero(as_tuple=True)
        values = torch.zeros(step.active.shape, device=rows.device)
        if not len(rows):
            return values
        check_limit(
            "for a scorer that reads text, a row's candidates (top_k or max_candidates)",
            int(step.active.sum(dim=1).max()),
            MAX_SCORED_TEXTS,
        )
        prefixes = self._prefixes(step)
        pairs = zip(rows.tolist(), step.candidate_ids[rows, slots].tolist(), strict=True)
        known = [prefixes[row] + self._known([last]) for row, last in pairs]
        texts = self.tokenizer.batch_decode(known, skip_special_tokens=True)
        if self.chat:
            scores = self._score(list(zip(rows.tolist(), texts, strict=True)), self._chat_reader(step))
        else:
            scores = self._score(texts, self.scorer.outputs)
        return values.index_put_((rows, slots), scores.to(values.device))

    def _known(self, ids: list[int]) -> list[int]:
        """Logits can be wider than the tokenizer. Those ids have no text, as special tokens have none."""
        return [token for token in ids if token < self._tokens]

    def _prefixes(self, step: Step) -> list[list[int]]:
        """What the candidates are appended to. It is found once a step, though a step may ask often."""
        notes, key = _notes(step.session), (self, "prefixes")
        if key not in notes or notes[key][0] is not step.input_ids:
            start = 0 if self.include_prompt and not self.chat else step.prompt_length
            notes[key] = step.input_ids, [self._ending(self._known(ids)) for ids in _rows(step, start, None)]
        return list(notes[key][1])

    def _ending(self, ids: list[int]) -> list[int]:
        """Enough of a long text to fill the scorer, so that a step's cost stops growing with the text."""
        model = self.scorer.model
        if model is None or model.limit is None or self.chat:
            return ids
        wanted = model.limit + _SPARE_TOKENS
        count = wanted + wanted // 4
        while 2 * count < len(ids):
            text = self.tokenizer.decode(ids[-count:], skip_special_tokens=True)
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

    def _chat_reader(self, step: Step) -> Callable[[Sequence[tuple[int, str]]], Tensor]:
        model = self.scorer.model
        assert model is not None
        parsed: dict[tuple[int, ...], list[Message]] = _notes(step.session).setdefault((self, "prompts"), {})
        prompts = [tuple(ids) if self.include_prompt else () for ids in _rows(step, 0, step.prompt_length)]
        for prompt in set(prompts) - parsed.keys():
            parsed[prompt] = parse_prompt(self.tokenizer, self._known([*prompt]))
        return lambda items: model.read_chats(
            [[*parsed[prompts[row]], {"role": "assistant", "content": text}] for row, text in items]
        )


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
    ids = step.input_ids[:, start:stop].masked_fill(step.attention_mask[:, start:stop] == 0, -1)
    return [[token for token in row if token >= 0] for row in ids.tolist()]
