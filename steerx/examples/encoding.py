"""From labelled texts to token ids."""

from __future__ import annotations

import hashlib
import warnings
from collections.abc import Iterable, Iterator, Sized
from dataclasses import dataclass, replace
from itertools import chain, islice, zip_longest
from typing import Any, Literal, NamedTuple

from steerx._support import ranks
from steerx._support.arguments import (
    check_choice,
    check_count,
    check_known_ids,
    is_text_list,
)
from steerx._support.limits import MAX_BATCH_SIZE
from steerx._support.progress import progress_bar
from steerx.hf.structure import text_stack
from steerx.text import (
    Chat,
    Message,
    Prompt,
    TemplateOptions,
    Tokens,
    checked_conversation,
    tokens_of,
    with_system,
)
from steerx.text.chat import check_optional_text
from steerx.text.reasoning import shared_length
from steerx.text.tokens import check_text

PromptFormat = Literal["raw", "chat_completion", "chat_prompt"]

CLASSES = ("positives", "negatives")  # an example's label is its place here
_RUN_TEXTS, _RUN_CHARACTERS = 128, 1 << 17  # tokenised in one call: whichever is reached first
_END: Any = object()


class _Text(NamedTuple):
    label: int
    number: int
    prompt: Prompt
    text: Prompt


@dataclass(frozen=True)
class Example:
    label: int
    index: int  # in its class
    ids: tuple[int, ...]  # empty for a blank text
    start: int  # the first position that is read: past the prompt, and never 0
    fold: int = 0
    first: int = 0  # where the text's own tokens begin
    digest: int = 0  # equal for texts that differ only in case or spacing

    def __str__(self) -> str:
        return f"{CLASSES[self.label]}[{self.index}]"


@dataclass(frozen=True, eq=False)
class Examples:
    """Two classes of texts and how to read them. `Probe.fit` describes the fields."""

    positives: Iterable[Prompt]
    negatives: Iterable[Prompt]
    prompts: str | Iterable[Prompt] | None
    prompt_format: PromptFormat
    max_examples: int | None
    max_length: int
    batch_size: int
    progress: bool | None
    group: Any = None
    system: str | None = None
    template_options: TemplateOptions = None
    bos: str = ""  # put before each raw text that lacks it

    def __post_init__(self) -> None:
        _check_texts("positives", self.positives)
        _check_texts("negatives", self.negatives)
        if not isinstance(self.prompts, str | None):
            _check_texts("prompts", self.prompts)
            for name in ("prompts", *CLASSES):
                if isinstance(getattr(self, name), set | frozenset):
                    raise TypeError(f"{name} must not be a set: texts are paired with prompts by their order")
        check_choice("prompt_format", self.prompt_format, PromptFormat)
        check_optional_text("system", self.system)
        if self.prompt_format == "chat_prompt" and self.prompts is not None:
            raise ValueError("prompt_format 'chat_prompt' takes no prompts: each example is the user turn")
        if self.max_examples is not None:
            check_count("max_examples", self.max_examples, 1)
        check_count("max_length", self.max_length, 2)
        check_count("batch_size", self.batch_size, 1, MAX_BATCH_SIZE)

    def resolved(self, tokenizer: Any) -> Examples:
        """With the format that conversations, a system prompt or template options imply, if it was "raw"."""
        (first, positives), (prompt, prompts) = _peeked(self.positives), _peeked(self.prompts)
        prompt_format = self.prompt_format
        framed = (self.system and tokens_of(tokenizer).has_template) or self.template_options
        if prompt_format == "raw" and (framed or isinstance(first, list) or isinstance(prompt, list)):
            turns = checked_conversation("positives[0]", first) if isinstance(first, list) else [{}]
            answers = prompts is not None or turns[-1].get("role") == "assistant"
            prompt_format = "chat_completion" if answers else "chat_prompt"
        return replace(self, positives=positives, prompts=prompts, prompt_format=prompt_format)

    def encode(self, model: Any, tokenizer: Any) -> Iterator[Example]:
        """Each example as token ids, the two classes in turn. Consumes iterators, and holds no text."""
        yield from self.resolved(tokenizer)._encode(model, tokens_of(tokenizer))

    def _encode(self, model: Any, tokens: Tokens) -> Iterator[Example]:
        if self.prompt_format != "raw" and not tokens.has_template:
            raise ValueError(
                f"prompt_format {self.prompt_format!r}, as for conversations, needs a tokenizer with a chat "
                "template"
            )
        stack = text_stack(model)
        limit = min(self.max_length, stack.max_positions or self.max_length)
        vocabulary, too_long = stack.vocabulary, 0
        progress = False if ranks.place(self.group)[0] else self.progress
        with progress_bar("Reading", self._total(), progress, texts=self._texts()) as texts:
            for (label, index, *_), ids, start, digest in self._tokenized(tokens, texts):
                check_known_ids(ids, vocabulary)
                excess = max(len(ids) - limit, 0)
                too_long += excess > 0
                first, kept = max(start - excess, 0), (*ids[:1], *ids[1 + excess :])
                yield Example(label, index, kept, max(first, 1), 0, first, digest)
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

    def _rows(self) -> Iterator[tuple[Prompt, ...]]:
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
        self, tokens: Tokens, texts: Iterable[_Text]
    ) -> Iterator[tuple[_Text, list[int], int, int]]:
        """Each text with its ids, the first position that depends on more than the prompt, and a digest."""
        chat = None if self.prompt_format == "raw" else Chat(tokens, self.template_options)
        encode = tokens.encode if chat else tokens.encode_raw
        for run in _runs(texts):
            openings, wholes = zip(*(self._written(row, chat) for row in run), strict=True)
            distinct = list(dict.fromkeys(openings))
            bare = dict(zip(distinct, encode(distinct), strict=True))
            for row, opening, whole, ids in zip(run, openings, wholes, encode(wholes), strict=True):
                text = row.text if isinstance(row.text, str) else row.text[-1]["content"]
                if not ids or not text.strip():
                    yield row, [], 0, 0
                elif len(ids) == 1:
                    # Position 0 is an attention sink with a huge norm, so the only token must not sit there.
                    yield row, [ids[0] if tokens.lead is None else tokens.lead, *ids], 1, _digest(whole)
                else:
                    # Comparing ids allows for a token that spans the end of the prompt.
                    shared = shared_length(ids, bare[opening])
                    yield row, ids, min(shared, len(ids) - 1), _digest(whole)

    def _written(self, row: _Text, chat: Chat | None) -> tuple[str, str]:
        """What comes before the example's own words, and all that the model reads."""
        name = f"{CLASSES[row.label]}[{row.number}]"
        if chat is None:
            if not (isinstance(row.prompt, str) and isinstance(row.text, str)):
                raise ValueError(
                    f"{name} or its prompt is a conversation, but the first example is a raw text"
                )
            opening = f"{self.system}\n\n{row.prompt}" if self.system else row.prompt
            opening = opening if (opening + row.text).startswith(self.bos) else self.bos + opening
            return opening, opening + row.text
        if self.prompt_format == "chat_prompt":
            messages = _turns(row.text, "user")
        elif self.prompts is not None:
            messages = [*_turns(row.prompt, "user"), *_turns(row.text, "assistant")]
        elif isinstance(row.text, str):
            raise ValueError(
                "prompt_format 'chat_completion' needs prompts: the user turns that were answered"
            )
        else:
            messages = row.text
        messages = with_system(messages, self.system)
        return chat.opening(messages), chat.render(messages)


def _digest(text: str) -> int:
    words = " ".join(text.casefold().split()).encode(errors="surrogatepass")
    return int.from_bytes(hashlib.blake2b(words, digest_size=8).digest(), "big")


def _turns(text: Prompt, role: str) -> list[Message]:
    return [{"role": role, "content": text}] if isinstance(text, str) else text


def _peeked(texts: Any) -> tuple[Any, Any]:
    """The first of ``texts``, and something that still gives them all."""
    if isinstance(texts, str | None):
        return texts, texts
    rest = iter(texts)
    first = list(islice(rest, 1))
    return next(iter(first), None), texts if isinstance(texts, Sized) else chain(first, rest)


def _runs(texts: Iterable[_Text]) -> Iterator[list[_Text]]:
    run, characters = [], 0
    for row in texts:
        run.append(row)
        characters += sum(len(turn["content"]) for text in row[2:] for turn in _turns(text, ""))
        if len(run) == _RUN_TEXTS or characters >= _RUN_CHARACTERS:
            yield run
            run, characters = [], 0
    if run:
        yield run


def _text(name: str, index: int, text: object) -> Prompt:
    if isinstance(text, list):
        return checked_conversation(f"{name}[{index}]", text)
    if not isinstance(text, str):
        raise TypeError(f"{name}[{index}] must be a str, got {type(text).__name__}")
    check_text(f"{name}[{index}]", text)
    return text


def _check_texts(name: str, texts: object) -> None:
    if not is_text_list(texts):
        raise TypeError(f"{name} must be a list or another iterable of texts, got {type(texts).__name__}")
