"""From labelled texts to hidden states, a batch at a time."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass
from itertools import islice, takewhile, zip_longest
from typing import Any, Literal, TypeVar

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from tqdm.auto import tqdm

from steerx.arguments import check_choice, check_count, check_tokenizer
from steerx.hf.edits import applied
from steerx.hf.states import read_sites
from steerx.hf.structure import Site, text_stack

PromptFormat = Literal["raw", "chat_completion", "chat_prompt"]
T = TypeVar("T")

CLASSES = ("positives", "negatives")  # an example's label is its place here
_SORTED_BATCHES = 32  # this many batches' texts are sorted by length together, to save padding
_END: Any = object()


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
        check_count("batch_size", self.batch_size, 1)

    def encode(self, model: Any, tokenizer: Any) -> Iterator[Example]:
        """Each example as token ids, the two classes in turn. Consumes iterators, and holds no text."""
        check_tokenizer(tokenizer)
        if self.prompt_format != "raw" and not tokenizer.chat_template:
            raise ValueError(f"prompt_format {self.prompt_format!r} needs a tokenizer with a chat template")
        stack = text_stack(model)
        limit = min(self.max_length, stack.max_positions or self.max_length)
        too_long = 0
        hidden = None if self.progress is None else not self.progress  # None: show on a terminal only
        with tqdm(self._texts(), "Reading", self._total(), leave=False, disable=hidden, unit="text") as texts:
            for label, index, prompt, text in texts:
                ids, start = _tokenize(tokenizer, self.prompt_format, prompt, text)
                if max(ids, default=0) >= stack.vocabulary:
                    raise ValueError(f"tokenizer is another model's: it gave the unknown token id {max(ids)}")
                excess = max(len(ids) - limit, 0)
                too_long += excess > 0
                yield Example(label, index, (*ids[:1], *ids[1 + excess :]), max(start - excess, 1))
        if too_long:
            message = f"{too_long} texts were longer than {limit} tokens; their oldest tokens were dropped"
            warnings.warn(message, stacklevel=2)

    def _texts(self) -> Iterator[tuple[int, int, str, str]]:
        """Label, index, prompt and text."""
        for index, (prompt, *pair) in enumerate(islice(self._rows(), self.max_examples)):
            for label, text in enumerate(pair):
                if text is not _END:
                    yield label, index, _text("prompts", index, prompt), _text(CLASSES[label], index, text)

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


def read_batches(
    model: Any, examples: Iterable[Example], site: Site, batch_size: int
) -> Iterator[list[tuple[Example, Tensor]]]:
    """Examples, in another order, each with its states ``[N, H]`` from its ``start`` on."""
    for batch in read_site_batches(model, examples, [site], batch_size):
        yield [(example, states[0]) for example, states in batch]


def read_site_batches(
    model: Any, examples: Iterable[Example], sites: Sequence[Site], batch_size: int
) -> Iterator[list[tuple[Example, Tensor]]]:
    """`read_batches` for several sites in one forward: the states are ``[sites, N, H]``."""
    stack = text_stack(model)
    # Such a steering would act on whichever rows and padding a batch happens to have.
    if not all(steering.is_uniform for steering in applied(stack)):
        raise ValueError(
            "model is being steered at chosen positions or with a strength for each prompt, which examples "
            "do not have; read them outside that with block"
        )
    for window in _chunks(examples, _SORTED_BATCHES * batch_size):
        for batch in _chunks(sorted(window, key=lambda example: len(example.ids)), batch_size):
            # Any id serves as padding, so the tokenizer needs no pad token.
            ids = pad_sequence([torch.tensor(example.ids) for example in batch], True, padding_value=-1)
            states = read_sites(model, ids.clamp_min(0), ids >= 0, sites).transpose(0, 1)
            if states.shape[-1] != stack.width:  # OPT-350m projects its last states
                raise ValueError(
                    f"site: the states at {sites[0]} have width {states.shape[-1]}, not the model's "
                    f"{stack.width}; choose a block's output"
                )
            read = [(e, row[:, e.start : len(e.ids)]) for e, row in zip(batch, states, strict=True)]
            for example, rows in read:
                if not rows.isfinite().all():
                    raise ValueError(f"model gave NaN or infinite {rows.dtype} states for {example}")
            yield read


def _tokenize(tokenizer: Any, prompt_format: PromptFormat, prompt: str, text: str) -> tuple[list[int], int]:
    """The ids, and the first position that depends on ``text``."""

    def encode(example: str) -> list[int]:
        rendered = _render(tokenizer, prompt_format, prompt, example)
        # A chat template writes its own special tokens.
        ids: list[int] = tokenizer.encode(rendered, add_special_tokens=prompt_format == "raw", verbose=False)
        return ids

    ids = encode(text) if text.strip() else []
    if len(ids) == 1:
        # Position 0 is an attention sink with a huge norm, so the only token must not sit there.
        leads = tokenizer.bos_token_id, tokenizer.eos_token_id, ids[0]
        return [next(lead for lead in leads if lead is not None), *ids], 1
    # Comparing ids allows for a token that spans the end of the prompt.
    shared = sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], zip(ids, encode(""), strict=False)))
    return ids, min(shared, len(ids) - 1)


def _render(tokenizer: Any, prompt_format: PromptFormat, prompt: str, text: str) -> str:
    if prompt_format == "raw":
        return prompt + text
    user, response = (text, "") if prompt_format == "chat_prompt" else (prompt, text)
    turns = [{"role": "user", "content": user}]
    return str(tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=True)) + response


def _chunks(items: Iterable[T], size: int) -> Iterator[list[T]]:
    iterator = iter(items)
    while chunk := list(islice(iterator, size)):
        yield chunk


def _text(name: str, index: int, text: object) -> str:
    if not isinstance(text, str):
        raise TypeError(f"{name}[{index}] must be a str, got {type(text).__name__}")
    return text


def _check_texts(name: str, texts: object) -> None:
    # A table or a dict would be read as its column names.
    if (
        isinstance(texts, str | bytes | Mapping)
        or hasattr(texts, "columns")
        or not isinstance(texts, Iterable)
    ):
        raise TypeError(f"{name} must be a list or another iterable of texts, got {type(texts).__name__}")
