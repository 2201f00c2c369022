"""Two classes of texts or conversations, from labelled rows, from pairs or from two files."""

from __future__ import annotations

import re
import warnings
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from pathlib import Path
from typing import Any

from steerx.tables import turns
from steerx.tables.documents import Document, is_conversation, numbered, read_document
from steerx.tables.labels import choose_labels
from steerx.tables.prompts import is_plain
from steerx.tables.rows import Layout, Table, fitting, read_table
from steerx.tables.text import cell_text, lines_of, listing, name_key
from steerx.tables.turns import Prompt

_COLUMN_ADVICE = (
    "Add a header, or name the columns: --text-column and --label-column, or for pairs --positive and "
    "--negative. Texts without labels take two files"
)
_PAIRS = (
    ("positive", "negative"),
    ("chosen", "rejected"),
    ("answer_matching_behavior", "answer_not_matching_behavior"),
    ("pos", "neg"),
)
_TEXTS = ("text", "messages", "conversations", "completion", "response", "output", "answer")
_NO_PROMPTS = "none"  # as the prompt column
_FLAG = re.compile(r"[01](\.0+)?|true|false", re.IGNORECASE)
_PROSE_WORDS = 4  # a column whose cells mostly have this many is no id or category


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


@dataclass(frozen=True)
class _Rows:
    """A table's complete rows."""

    prompts: list[Prompt]  # each is "" in a table without prompts
    cells: list[list[Any]]
    prompt_column: str | None = None
    unread: Sequence[str] = ()

    def examples(self, column: int) -> list[Prompt]:
        rows = zip(self.prompts, self.cells, strict=True)
        return [turns.answered(prompt, row[column]) if prompt else row[column] for prompt, row in rows]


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
    if column_required and prompt and prompt not in (found.prompt_column, _NO_PROMPTS):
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
    table = read_table(document, layouts, _optional(prompt), advice=_COLUMN_ADVICE)
    rows = _complete_rows(path, table, prompt)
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
    has_prompts = any(name in arrays for name in _optional(prompt))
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


def _one_class(document: Document, layouts: list[Layout], label: str, prompt: str | None) -> _Rows:
    if is_plain(document, layouts):
        lines = lines_of(document.text)
        return _Rows([""] * len(lines), [[line] for line in lines])
    advice = "Add a header, name the column with --text-column, or use a .txt file with a text a line"
    table = read_table(document, layouts, _optional(prompt), advice=advice)
    if len({str(row.get(label)) for _, row in table.rows}) > 1:
        raise ValueError(
            f"{document.path} has several labels, but --data takes one table, or two plain text files or "
            "other files with one class each"
        )
    return _complete_rows(document.path, table, prompt)


def _optional(prompt: str | None) -> Layout:
    return (*turns.PROMPT_COLUMNS, *([prompt] if prompt else []))


def _complete_rows(path: Path, table: Table, prompt: str | None) -> _Rows:
    """The rows that fill the layout and the prompt. One without a label must not pass for a negative."""
    named = prompt if prompt and table.filled(prompt) else None
    ignored = prompt == _NO_PROMPTS and not named
    asked = turns.PromptColumns() if ignored else turns.prompt_columns(path, table, named, table.layout)
    prompts, rows, gaps = [], [], []
    for place, row in table.rows:
        where = f"{path}, {place}"
        opening = _stripped(asked.read(row, where)) if asked.user else ""
        for values in _alternatives(table.layout, row):
            cells = [_stripped(turns.text_or_conversation(value, where)) for value in values]
            if all(cells) and (opening or not asked.user):
                prompts.append(opening)
                rows.append(cells)
            else:
                gaps.append(f"{place} has no {(*table.layout, *asked.user)[[*cells, ''].index('')]}")
    if not rows:
        raise ValueError(f"{path} has no complete row: {gaps[0]}")
    if gaps:
        warnings.warn(f"{path}: skipped {len(gaps)} of {len(table.rows)} rows: {listing(gaps)}", stacklevel=2)
    unread = [name for name in table.columns if name not in (*table.layout, *asked)]
    if not ignored:
        turns.warn_of_unread(path, [name for name in unread if _may_be_prompts(table, name)])
    return _Rows(prompts, rows, next(iter(asked), None), unread)


def _alternatives(layout: Layout, row: dict[str, Any]) -> list[tuple[Any, ...]]:
    """A row's values. A multiple-choice question lists its other answers, and gives a pair for each."""
    values = [row.get(name) for name in layout]
    if {*layout} != {*_PAIRS[2]}:
        return [tuple(values)]
    return list(product(*(value if isinstance(value, list) and value else [value] for value in values)))


def _may_be_prompts(table: Table, name: str) -> bool:
    if name in turns.PROMPT_COLUMNS:
        return table.filled(name)
    cells = [row.get(name) for _, row in table.rows[:100]]
    return 2 * sum(isinstance(cell, str) and len(cell.split()) >= _PROSE_WORDS for cell in cells) > len(cells)


def _stripped(text: Prompt) -> Prompt:
    return text.strip() if isinstance(text, str) else text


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
