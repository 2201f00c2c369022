"""From labelled texts to token ids."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Iterator, Sized
from dataclasses import dataclass
from itertools import islice, takewhile, zip_longest
from operator import eq
from typing import Any, Literal, NamedTuple

from steerx._support import ranks
from steerx._support.arguments import (
    check_choice,
    check_count,
    check_known_ids,
    check_tokenizer,
    is_text_list,
)
from steerx._support.limits import MAX_BATCH_SIZE, check_length
from steerx._support.progress import progress_bar
from steerx.hf.structure import text_stack

PromptFormat = Literal["raw", "chat_completion", "chat_prompt"]

CLASSES = ("positives", "negatives")  # an example's label is its place here
_RUN_TEXTS, _RUN_CHARACTERS = 128, 1 << 17  # tokenised in one call: whichever is reached first
_END: Any = object()


class _Text(NamedTuple):
    label: int
    number: int
    prompt: str
    text: str


@dataclass(frozen=True)
class Example:
    label: int
    index: int  # in its class
    ids: tuple[int, ...]  # empty for a blank text
    start: int  # the first position that is read: past the prompt, and never 0
    fold: int = 0

    def __str__(self) -> str:
        return f"{CLASSES[self.label]}[{self.index}]"


@dataclass(frozen=True, eq=False)
class Examples:
    """Two classes of texts and how to read them. `Probe.fit` describes the fields."""

    positives: Iterable[str]
    negatives: Iterable[str]
    prompts: str | Iterable[str] | None
    prompt_format: PromptFormat
    max_examples: int | None
    max_length: int
    batch_size: int
    progress: bool | None
    group: Any = None

    def __post_init__(self) -> None:
        _check_texts("positives", self.positives)
        _check_texts("negatives", self.negatives)
        if not isinstance(self.prompts, str | None):
            _check_texts("prompts", self.prompts)
            for name in ("prompts", *CLASSES):
                if isinstance(getattr(self, name), set | frozenset):
                    raise TypeError(f"{name} must not be a set: texts are paired with prompts by their order")
        check_choice("prompt_format", self.prompt_format, PromptFormat)
        if self.prompt_format == "chat_completion" and self.prompts is None:
            raise ValueError(
                "prompt_format 'chat_completion' needs prompts: the user turns that were answered"
            )
        if self.prompt_format == "chat_prompt" and self.prompts is not None:
            raise ValueError("prompt_format 'chat_prompt' takes no prompts: each example is the user turn")
        if self.max_examples is not None:
            check_count("max_examples", self.max_examples, 1)
        check_count("max_length", self.max_length, 2)
        check_count("batch_size", self.batch_size, 1, MAX_BATCH_SIZE)

    def encode(self, model: Any, tokenizer: Any) -> Iterator[Example]:
        """Each example as token ids, the two classes in turn. Consumes iterators, and holds no text."""
        check_tokenizer(tokenizer)
        if self.prompt_format != "raw" and not tokenizer.chat_template:
            raise ValueError(f"prompt_format {self.prompt_format!r} needs a tokenizer with a chat template")
        stack = text_stack(model)
        limit = min(self.max_length, stack.max_positions or self.max_length)
        vocabulary, too_long = stack.vocabulary, 0
        progress = False if ranks.place(self.group)[0] else self.progress
        with progress_bar("Reading", self._total(), progress, texts=self._texts()) as texts:
            for (label, index, *_), ids, start in _tokenized(tokenizer, self.prompt_format, texts):
                check_known_ids(ids, vocabulary)
                excess = max(len(ids) - limit, 0)
                too_long += excess > 0
                yield Example(label, index, (*ids[:1], *ids[1 + excess :]), max(start - excess, 1))
        if too_long:
            message = f"{too_long} texts were longer than {limit} tokens; their oldest tokens were dropped"
            warnings.warn(message, stacklevel=2)

    def _texts(self) -> Iterator[_Text]:
        for index, (prompt, *pair) in enumerate(islice(self._rows(), self.max_examples)):
            for label, text in enumerate(pair):
                if text is not _END:
                    yield _Text(
                        label, index, _text("prompts", index, prompt), _text(CLASSES[label], index, text)
                    )

    def _rows(self) -> Iterator[tuple[str, ...]]:
        if isinstance(self.prompts, str | None):
            for pair in zip_longest(self.positives, self.negatives, fillvalue=_END):
                yield self.prompts or "", *pair
            return
        for index, row in enumerate(
            zip_longest(self.prompts, self.positives, self.negatives, fillvalue=_END)
        ):
            for name, text in zip(("prompts", *CLASSES), row, strict=True):
                if text is _END:
                    raise ValueError(
                        f"each prompt needs a positive and a negative, but {name} has only {index}"
                    )
            yield row

    def _total(self) -> int | None:
        if not (isinstance(self.positives, Sized) and isinstance(self.negatives, Sized)):
            return None
        sizes = len(self.positives), len(self.negatives)
        return sum(min(size, self.max_examples or size) for size in sizes)


def _tokenized(
    tokenizer: Any, prompt_format: PromptFormat, texts: Iterable[_Text]
) -> Iterator[tuple[_Text, list[int], int]]:
    """Each text with its ids, and the first position that depends on the text and not on the prompt alone."""

    def encode(strings: Iterable[str]) -> list[list[int]]:
        # A chat template writes its own special tokens.
        options = {"add_special_tokens": prompt_format == "raw", "return_attention_mask": False}
        return list(tokenizer(list(strings), verbose=False, **options)["input_ids"])

    for run in _runs(texts):
        prompts = {row.prompt for row in run}
        openings = {p: p if prompt_format == "raw" else _user_turn(tokenizer, p) for p in prompts}
        bare = dict(zip(openings, encode(openings.values()), strict=True))
        whole = encode(
            _user_turn(tokenizer, text) if prompt_format == "chat_prompt" else openings[prompt] + text
            for _, _, prompt, text in run
        )
        for row, ids in zip(run, whole, strict=True):
            if not ids or not row.text.strip():
                yield row, [], 0
            elif len(ids) == 1:
                # Position 0 is an attention sink with a huge norm, so the only token must not sit there.
                leads = tokenizer.bos_token_id, tokenizer.eos_token_id, ids[0]
                yield row, [next(lead for lead in leads if lead is not None), *ids], 1
            else:
                # Comparing ids allows for a token that spans the end of the prompt.
                shared = sum(takewhile(bool, map(eq, ids, bare[row.prompt])))
                yield row, ids, min(shared, len(ids) - 1)


def _user_turn(tokenizer: Any, content: str) -> str:
    turns = [{"role": "user", "content": content}]
    return str(tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=True))


def _runs(texts: Iterable[_Text]) -> Iterator[list[_Text]]:
    run, characters = [], 0
    for row in texts:
        run.append(row)
        characters += len(row.prompt) + len(row.text)
        if len(run) == _RUN_TEXTS or characters >= _RUN_CHARACTERS:
            yield run
            run, characters = [], 0
    if run:
        yield run


def _text(name: str, index: int, text: object) -> str:
    if not isinstance(text, str):
        raise TypeError(f"{name}[{index}] must be a str, got {type(text).__name__}")
    check_length(f"{name}[{index}]", text)
    return text


def _check_texts(name: str, texts: object) -> None:
    if not is_text_list(texts):
        raise TypeError(f"{name} must be a list or another iterable of texts, got {type(texts).__name__}")
