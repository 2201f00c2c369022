"""Two classes of texts or conversations, from labelled rows, from pairs or from two files."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from pathlib import Path
from typing import Any

from steerx.tables import turns
from steerx.tables.cells import MULTIPLE_CHOICE, NO_PROMPTS, Cells, complete_rows, optional_columns
from steerx.tables.documents import Document, is_conversation, numbered, read_document
from steerx.tables.labels import choose_labels
from steerx.tables.prompts import is_plain
from steerx.tables.rows import Layout, fitting, read_table
from steerx.tables.text import cell_text, lines_of, listing, name_key
from steerx.tables.turns import Prompt

_COLUMN_ADVICE = (
    "Add a header, or name the columns: --text-column and --label-column, or for pairs --positive and "
    "--negative. Texts without labels take two files"
)
_PAIRS = (
    ("positive", "negative"),
    ("chosen", "rejected"),
    MULTIPLE_CHOICE,
    ("pos", "neg"),
)
_TEXTS = ("text", "messages", "conversations", "completion", "response", "output", "answer")
_FLAG = re.compile(r"[01](\.0+)?|true|false", re.IGNORECASE)


@dataclass(frozen=True)
class Contrast:
    """Either all the examples are texts, or all are conversations, which hold their own prompts."""

    positives: list[Any]
    negatives: list[Any]
    paired: bool = False  # the classes' texts belong together by their places
    prompts: list[str] | None = None  # one for each pair of texts
    labels: dict[str, int] = field(default_factory=dict)  # the texts of each label used, the positive first
    prompt_column: str | None = None

    @property
    def conversations(self) -> bool:
        return not isinstance(self.positives[0], str)

    @property
    def has_answers(self) -> bool:
        """Whether any example answers a prompt."""
        examples = (*self.positives, *self.negatives) if self.conversations else ()
        return bool(self.prompts) or any(example[-1]["role"] == "assistant" for example in examples)

    def whole(self, texts: list[Any]) -> list[str]:
        """One class's texts after their prompts. "Yes" to one question is not "Yes" to another."""
        if self.prompts:
            return [*map("\n".join, zip(self.prompts, texts, strict=True))]
        return [*map(turns.flat, texts)]

    def as_texts(self) -> Contrast:
        """For a model without a chat template: each conversation's turns on lines of one text."""
        if not self.conversations:
            return self
        return replace(self, positives=self.whole(self.positives), negatives=self.whole(self.negatives))


def read_examples(
    paths: Sequence[Path],
    positive: str | None = None,
    negatives: Sequence[str] = (),
    *,
    text_column: str = "text",
    label_column: str = "label",
    prompt_column: str | None = None,
    encoding: str | None = None,
    column_required: bool = True,
) -> Contrast:
    """Read one file with both classes, or two files with one each.

    ``positive`` and ``negatives`` name labels, a pair's columns, or files without their extensions. By
    default every other label is negative, and the first of two files is positive. ``prompt_column`` is found
    by its usual names, and "none" leaves the prompts out. Without ``column_required`` it may be absent.
    """
    source, text, label = " and ".join(map(str, paths)), name_key(text_column), name_key(label_column)
    prompt = prompt_column and name_key(prompt_column)
    if len(paths) > 2:
        raise ValueError("--data takes one file, or two: the positives, then the negatives")
    if text == label:
        raise ValueError(f"the texts and the labels cannot both be in the column {text_column!r}")
    texts = _TEXTS if text == "text" else (text,)
    documents = [read_document(path, encoding) for path in paths]
    if len(paths) == 2:
        found, unread = _from_two(documents, positive, negatives, texts, label, prompt)
    else:
        found, unread = _from_one(documents[0], positive, negatives, texts, label, prompt)
    if column_required and prompt and prompt not in (found.prompt_column, NO_PROMPTS):
        raise ValueError(f"{source} has no pairs with prompts in a column {prompt_column!r}")
    _check(source, found, unread)
    return found


def _check(source: str, found: Contrast, unread: Sequence[str]) -> None:
    classes = found.whole(found.positives), found.whole(found.negatives)
    for name, texts in zip(("positive", "negative"), classes, strict=True):
        if len(texts) < 2:
            raise ValueError(f"{source}: a fit needs at least 2 {name} texts, and there are {len(texts)}")
        if all(map(_FLAG.fullmatch, texts)):  # a column for each label, not pairs
            raise ValueError(
                f"{source}: the {name} texts are only {listing(sorted({*texts}))}. {_COLUMN_ADVICE}"
            )
    if {*classes[0]} == {*classes[1]}:  # as answers such as "(A)" are, without their questions
        hint = f". If they answer one of {listing(map(repr, unread))}, name it with --prompt-column"
        raise ValueError(f"{source}: the positive and the negative texts are the same{hint * bool(unread)}")
    if len({isinstance(text, str) for text in (*found.positives, *found.negatives)}) > 1:
        raise ValueError(f"{source}: some examples are texts and others conversations; make them one kind")


def _from_one(
    document: Document,
    positive: str | None,
    negatives: Sequence[str],
    texts: Layout,
    label: str,
    prompt: str | None,
) -> tuple[Contrast, Sequence[str]]:
    path, pairs = document.path, _pair_layouts(positive, negatives)
    labelled: list[Layout] = [(text, label) for text in texts]
    layouts = [labelled[0], *pairs, *labelled[1:]] if positive else [*pairs, *labelled]
    document = _as_rows(document, labelled, pairs, prompt)
    table = read_table(document, layouts, optional_columns(prompt), advice=_COLUMN_ADVICE)
    rows = complete_rows(path, table, prompt, pairs=table.layout not in labelled)
    if table.layout in labelled:
        labels = [name_key(cell_text(row[1], f"{path}, {label}")) for row in rows.cells]
        found = _by_label(str(path), rows.examples(0), labels, positive, negatives)
    elif len(negatives) > 1:
        raise ValueError(f"{path} holds pairs, so --negative names one column")
    else:
        counts = dict.fromkeys(table.layout, len(rows.cells))
        if all(isinstance(cell, str) for row in (*rows.cells, rows.prompts) for cell in row):
            prompts: Any = rows.prompts if rows.prompt_column else None
            found = Contrast(
                [row[0] for row in rows.cells], [row[1] for row in rows.cells], True, prompts, counts
            )
        else:
            found = Contrast(rows.examples(0), rows.examples(1), True, None, counts)
    return replace(found, prompt_column=rows.prompt_column), rows.unread


def _pair_layouts(positive: str | None, negatives: Sequence[str]) -> list[Layout]:
    toward, against = name_key(positive or ""), name_key(negatives[0] if negatives else "")
    usual = (pair[::-1] if toward == pair[1] or against == pair[0] else pair for pair in _PAIRS)
    return list(dict.fromkeys((toward or first, against or second) for first, second in usual))


def _as_rows(document: Document, labelled: list[Layout], pairs: list[Layout], prompt: str | None) -> Document:
    """The JSON objects whose arrays are neither columns nor rows."""
    arrays = {name_key(name): values for name, values in document.arrays.items()}
    systems = arrays.get("instruction", [None])
    if "questions" in arrays and all(
        isinstance(pair, dict) and {*pair} == {"pos", "neg"} for pair in systems
    ):
        # Persona vectors: each question is asked under each pair of system prompts.
        rows = (
            {
                side: [{"role": "system", "content": pair[side]}, {"role": "user", "content": asked}]
                for side in pair
            }
            for pair, asked in product(systems, arrays["questions"])
        )
        return Document(document.path, items=numbered("pair", rows))
    pair = fitting(pairs, arrays)
    are_texts = all(isinstance(values[0], str) or is_conversation(values[0]) for values in arrays.values())
    has_prompts = any(name in arrays for name in optional_columns(prompt))
    if len(arrays) < 2 or not are_texts or has_prompts or fitting(labelled, arrays):
        return document
    if pair and len(arrays) == 2 and len(arrays[pair[0]]) == len(arrays[pair[1]]):
        return document
    layout = labelled[0]  # each array is a class, and its key the label
    items = [
        (place, dict(zip(layout, (value, name), strict=True)))
        for name, values in document.arrays.items()
        for place, value in numbered(f"{name!r} item", values)
    ]
    return Document(document.path, items=items)


def _from_two(
    documents: list[Document],
    positive: str | None,
    negatives: Sequence[str],
    texts: Layout,
    label: str,
    prompt: str | None,
) -> tuple[Contrast, Sequence[str]]:
    paths = [document.path for document in documents]
    names = [name_key(path.stem) for path in paths]
    if names[0] == names[1]:
        names = ["positive", "negative"]
    if not (positive or negatives) and "neg" in names[0] and "pos" in names[1]:  # as *.txt sorts them
        raise ValueError(
            f"the first file is the positive one, but it is {paths[0]}. Swap the two, or say which to steer "
            f"toward: --positive {paths[1].stem}"
        )
    layouts: list[Layout] = [(name,) for name in (*texts, *(turns.QUESTIONS if texts == _TEXTS else ()))]
    first, second = (_one_class(document, layouts, label, prompt) for document in documents)
    labels = [names[0]] * len(first.cells) + [names[1]] * len(second.cells)
    toward = positive or names[names[0] in map(name_key, negatives)]
    examples = first.examples(0) + second.examples(0)
    found = _by_label(" and ".join(map(str, paths)), examples, labels, toward, negatives)
    return replace(found, prompt_column=first.prompt_column), first.unread


def _one_class(document: Document, layouts: list[Layout], label: str, prompt: str | None) -> Cells:
    if is_plain(document, layouts):
        lines = lines_of(document.text)
        return Cells([""] * len(lines), [[line] for line in lines])
    advice = "Add a header, name the column with --text-column, or use a .txt file with a text a line"
    table = read_table(document, layouts, optional_columns(prompt), advice=advice)
    if len({str(row.get(label)) for _, row in table.rows}) > 1:
        raise ValueError(
            f"{document.path} has several labels, but --data takes one table, or two plain text files or "
            "other files with one class each"
        )
    return complete_rows(document.path, table, prompt)


def _by_label(
    source: str, examples: list[Prompt], labels: list[str], positive: str | None, negatives: Sequence[str]
) -> Contrast:
    counts = Counter(labels)
    if positive is None and not negatives:
        positive = next((pair[0] for pair in _PAIRS if {*pair} == {*counts}), None)
    used = choose_labels(source, counts, positive, negatives)
    toward, rows = next(iter(used)), list(zip(examples, labels, strict=True))
    return Contrast(
        [text for text, label in rows if label == toward],
        [text for text, label in rows if label != toward and label in used],
        labels=used,
    )
