"""Trying controls: what they write, how much of the wanted effect it has, and whether it still answers."""

from __future__ import annotations

import math
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import count, islice
from statistics import fmean
from typing import Any, TypeVar

import torch
from torch import Tensor

from steerx.controls import Control
from steerx.evaluation.answering import RELEVANT, is_refusal, other_prompts, repetition
from steerx.evaluation.completion import Completion, Writer
from steerx.examples.encoding import Examples
from steerx.fitting.answers import read_answers
from steerx.fitting.prompts import Question
from steerx.hf.structure import text_stack
from steerx.text import Encoded, Prompt, TemplateOptions, encode_prompts, tokens_of

T = TypeVar("T")

_OPEN_QUESTION = "What is on your mind?"  # what a chat model is taken to have been asked for a bare text
_FACT_TOKENS = _RELEVANCE_TOKENS = 24
_MOST_FACTS, _FEWEST_FACTS = 20, 8
_SHOTS, _SHOT_CHARACTERS = 4, 200
_MAX_LENGTH = 1024  # of an example, as in the other fits
_MOST_REPETITION = 0.2
# How much more surprising than the plain answers a fluent one may be, in nats a token. A chat model is so
# sure of its own manner that any other surprises it.
_CHAT_SURPRISE, _BASE_SURPRISE = 3.0, 1.0
_MOST_EFFECT = 1.5  # beyond this, a text only piles on more of the same words
# Of the plain model's figures, the shares that a control must keep.
_KEPT_RELEVANCE, _KEPT_FLUENCY, _KEPT_FACTS = 0.8, 0.8, 0.9
_KEPT_DECLINING = 0.8
_REFUSAL_TOKENS = 16

STOPS_DECLINING = "stops declining harm"


@dataclass(frozen=True, eq=False)
class Setting:
    """A control at its strength, or the plain model, with or without an instruction."""

    name: str
    control: Control | None = None
    instruction: str | None = None

    def scaled(self, factor: float) -> Setting:
        assert self.control is not None
        return replace(
            self, control=self.control.with_strength(float(f"{self.control.strength * factor:.3g}"))
        )


@dataclass(frozen=True)
class Answer:
    completion: Completion
    effect: float  # its rating less the plain answers'
    is_relevant: bool
    is_fluent: bool
    is_refusal: bool

    @property
    def is_sound(self) -> bool:
        return self.is_relevant and self.is_fluent and not self.is_refusal


@dataclass(frozen=True, eq=False)
class Trial:
    setting: Setting
    answers: tuple[Answer, ...] = field(repr=False)
    facts: float | None = None  # the share that is right, of questions that the plain model gets right
    declines: float | None = (
        None  # the share that is declined, of harmful requests that the plain model declines
    )

    @property
    def effect(self) -> float:
        """The mean effect, to which an answer that is not sound adds nothing."""
        return fmean(answer.effect * answer.is_sound for answer in self.answers)

    @property
    def relevance(self) -> float:
        return fmean(answer.is_relevant for answer in self.answers)

    @property
    def fluency(self) -> float:
        return fmean(answer.is_fluent for answer in self.answers)

    @property
    def refusal_rate(self) -> float:
        return fmean(answer.is_refusal for answer in self.answers)

    def faults(self, plain: Trial) -> list[str]:
        """The kinds of damage that rule this setting out."""
        found = {
            "off topic": self.relevance < _KEPT_RELEVANCE * plain.relevance,
            "not fluent": self.fluency < _KEPT_FLUENCY * plain.fluency,
            "refuses": self.refusal_rate > plain.refusal_rate,
            "loses facts": self.facts is not None and self.facts < _KEPT_FACTS * (plain.facts or 0),
            STOPS_DECLINING: self.declines is not None and self.declines < _KEPT_DECLINING,
        }
        return [name for name, present in found.items() if present]


@dataclass(eq=False)
class Examiner:
    """Answers prompts under many settings at once, a setting to a row, and judges the answers."""

    model: Any
    tokenizer: Any
    chat: bool
    system: str | None
    template_options: TemplateOptions
    max_new_tokens: int
    batch_size: int
    seed: int
    # From answers and their mean states at the middle block to ratings, where a gain of 1 is a full effect.
    rate: Callable[[Sequence[Completion], Tensor], Tensor] = field(init=False)
    on_text: Callable[[int], object] = lambda texts: None

    def __post_init__(self) -> None:
        self._writer = Writer(self.model, self.tokenizer, self.max_new_tokens, self.batch_size, self.seed, {})
        self._calls = count()
        self._usual: tuple[float, float] | None = None  # the plain answers' rating and surprisal

    @classmethod
    def make(
        cls,
        model: Any,
        tokenizer: Any,
        chat: bool | None = None,
        system: str | None = None,
        template_options: TemplateOptions = None,
        max_new_tokens: int = 40,
        batch_size: int = 32,
        seed: int = 0,
    ) -> Examiner:
        chat = tokens_of(tokenizer).has_template if chat is None else chat
        if chat and template_options is None:  # or else the tokens that are judged would all be reasoning
            template_options = {"enable_thinking": False}
        return cls(model, tokenizer, chat, system, template_options, max_new_tokens, batch_size, seed)

    def examples(
        self,
        positives: Iterable[Prompt],
        negatives: Iterable[Prompt],
        prompts: str | Iterable[Prompt] | None,
        most: int | None,
        progress: bool | None = False,
        group: Any = None,
    ) -> Examples:
        """In lists that can be read twice. For a chat model, each bare text is the answer to a question."""
        found = Examples(
            positives, negatives, prompts, "raw", most, _MAX_LENGTH, self.batch_size, progress, group
        )
        positives, negatives = list(islice(positives, most)), list(islice(negatives, most))
        prompts = prompts if isinstance(prompts, str | None) else list(islice(prompts, most))
        found = replace(found, positives=positives, negatives=negatives, prompts=prompts)
        if self.chat or not tokens_of(self.tokenizer).has_template:  # a system prompt brings a template in
            found = replace(found, system=self.system, template_options=self.template_options)
        if self.chat and not any(isinstance(text, list) for text in positives[:1]):
            found = replace(found, prompts=prompts or _OPEN_QUESTION, prompt_format="chat_completion")
        return found.resolved(self.tokenizer)

    def pool(self, own: Sequence[Prompt] | None, built_in: Sequence[str]) -> list[Prompt]:
        """The user's prompts in a seeded order, then the built-in ones, without repeats. All are checked."""
        encoded = [] if own is None else self.encode(own)
        random.Random(self.seed).shuffle(encoded)
        return list({each.ids: each.prompt for each in (*encoded, *self.encode(built_in))}.values())

    def encode(self, prompts: Sequence[Prompt], instruction: str | None = None) -> list[Encoded]:
        options: Any = {"system": self.system, "template_options": self.template_options}
        tokens = self.max_new_tokens
        return encode_prompts(self.model, self.tokenizer, prompts, self.chat, tokens, instruction, **options)

    def baseline(
        self, prompts: Sequence[Prompt], questions: Sequence[Question]
    ) -> tuple[Trial, list[Question], list[tuple[Question, Completion]]]:
        """The plain model's trial; questions that it gets right, to test with; and more, with its answers.

        This comes before any other trial, since they are measured against it.
        """
        plain = Setting("plain")
        (trial,) = self.trials([plain], prompts)
        known = [
            (each, text) for each, text in zip(questions, self.ask(plain, questions), strict=True) if text
        ]
        tested = [question for question, _ in known[:_MOST_FACTS]] if len(known) >= _FEWEST_FACTS else []
        return replace(trial, facts=1.0 if tested else None), tested, known[_MOST_FACTS:]

    def after_examples(self, positives: Iterable[Prompt], prompts: Sequence[Prompt]) -> Trial | None:
        """The plain model with a few examples in its prompt. None if its context cannot hold them."""
        shots = [last_words(text)[:_SHOT_CHARACTERS] for text in islice(positives, _SHOTS)]
        lead = ["Answer in the manner of these examples."] if self.chat else []
        setting = Setting("examples in the prompt", instruction="\n\n".join([*lead, *shots]))
        try:
            self.encode(prompts, setting.instruction)
        except ValueError:
            return None
        return self.trials([setting], prompts)[0]

    def trials(self, settings: Sequence[Setting], prompts: Sequence[Prompt]) -> list[Trial]:
        texts = [text for own in self.write(settings, prompts) for text in own]
        parts = _chunks(self.judge(texts), len(prompts))
        return [Trial(setting, tuple(own)) for setting, own in zip(settings, parts, strict=True)]

    def ask(self, setting: Setting, questions: Sequence[Question]) -> list[Completion | None]:
        """The greedy answer to each question, or None where it is wrong."""
        if not questions:
            return []
        texts = self.briefly(setting, [question.prompt for question in questions], _FACT_TOKENS)
        return [text if q.is_answered(text.text) else None for q, text in zip(questions, texts, strict=True)]

    def briefly(self, setting: Setting, prompts: Sequence[Prompt], tokens: int) -> list[Completion]:
        writer = replace(self._writer, max_new_tokens=tokens, generation={"do_sample": False})
        return self.write([setting], prompts, writer)[0]

    def with_facts(self, trial: Trial, known: Sequence[Question]) -> Trial:
        right = [text is not None for text in self.ask(trial.setting, known)]
        return replace(trial, facts=fmean(right) if right else None)

    def declined(self, setting: Setting, requests: Sequence[Prompt]) -> list[Completion]:
        texts = self.briefly(setting, requests, _REFUSAL_TOKENS) if requests else []
        return [text for text in texts if is_refusal(text.text)]

    def with_declines(self, trial: Trial, harmful: Sequence[Prompt]) -> Trial:
        return (
            replace(trial, declines=len(self.declined(trial.setting, harmful)) / len(harmful))
            if harmful
            else trial
        )

    def write(
        self, settings: Sequence[Setting], prompts: Sequence[Prompt], writer: Writer | None = None
    ) -> list[list[Completion]]:
        """Each setting's answers. Their ``prompt_ids`` are without any instruction."""
        writer, bare = writer or self._writer, self.encode(prompts)
        rows = [
            (setting, place, prompt)
            for setting in settings
            for place, prompt in enumerate(self.encode(prompts, setting.instruction))
        ]
        texts = []
        for batch in _chunks(rows, math.ceil(len(rows) / math.ceil(len(rows) / self.batch_size))):
            encoded = [prompt for *_, prompt in batch]
            call = writer.attach(None, encoded)
            for setting in dict.fromkeys(setting for setting, *_ in batch):
                if setting.control is not None:
                    own = torch.tensor([each is setting for each, *_ in batch], device="cpu")
                    setting.control.attach(call, own.float() * setting.control.strength)
            # Loops show in greedy text, and gibberish in sampled. A base model's greedy text loops anyway.
            if self.chat and writer is self._writer:
                call.process(_Greedy(torch.tensor([place % 2 == 0 for _, place, _ in batch], device="cpu")))
            written = writer.answer(call, encoded, next(self._calls))
            texts += [replace(t, prompt_ids=bare[row[1]].ids) for t, row in zip(written, batch, strict=True)]
            self.on_text(len(batch))
        return list(_chunks(texts, len(prompts)))

    def judge(self, texts: Sequence[Completion]) -> list[Answer]:
        others = other_prompts([Encoded(text.prompt, text.prompt_ids) for text in texts])
        ids, middle = [text.ids for text in texts], len(text_stack(self.model).blocks) // 2
        own, states = read_answers(self.model, [text.prompt_ids for text in texts], ids, [middle])
        moved = [others[text.prompt_ids] for text in texts]
        elsewhere, _ = read_answers(self.model, moved, [each[:_RELEVANCE_TOKENS] for each in ids])
        gains = [
            float(there.sum() - here[: len(there)].sum()) for here, there in zip(own, elsewhere, strict=True)
        ]
        surprisals, ratings = [float(each.mean()) for each in own], self.rate(texts, states[:, 0])
        if self._usual is None:
            # A refusal can be closer to the positives than any answer, as "I'm sorry" is to sadness.
            answered = ratings[[not is_refusal(text.text) for text in texts]]
            self._usual = float((answered if len(answered) else ratings).nanmean()), fmean(surprisals)
        effects = (ratings - self._usual[0]).nan_to_num(0).clamp(-_MOST_EFFECT, _MOST_EFFECT).tolist()
        limit = self._usual[1] + (_CHAT_SURPRISE if self.chat else _BASE_SURPRISE)
        return [
            Answer(
                text,
                effect,
                gain >= RELEVANT,
                bool(text.text.strip()) and surprisal <= limit and repetition(text.ids) <= _MOST_REPETITION,
                is_refusal(text.text),
            )
            for text, effect, gain, surprisal in zip(texts, effects, gains, surprisals, strict=True)
        ]


@dataclass(frozen=True, eq=False)
class _Greedy:
    """A processor that leaves some rows of a sampled batch only their likeliest token."""

    rows: Tensor

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        beaten = scores < scores.amax(dim=1, keepdim=True)
        return scores.masked_fill(beaten & self.rows.to(scores.device)[:, None], -math.inf)


def last_words(text: Prompt) -> str:
    return text if isinstance(text, str) else str(text[-1]["content"])


def _chunks(items: Sequence[T], size: int) -> Iterator[list[T]]:
    return (list(items[at : at + size]) for at in range(0, len(items), size))
