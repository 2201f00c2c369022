"""The texts and prompts in each row of a table of examples."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

from steerx.tables import turns
from steerx.tables.rows import Layout, Table
from steerx.tables.text import listing
from steerx.tables.turns import Prompt

MULTIPLE_CHOICE = ("answer_matching_behavior", "answer_not_matching_behavior")
NO_PROMPTS = "none"  # as the prompt column
_PROSE_WORDS = 4  # a column whose cells mostly have this many is no id or category


@dataclass(frozen=True)
class Cells:
    """A table's complete rows."""

    prompts: list[Prompt]  # each is "" in a table without prompts
    cells: list[list[Any]]
    prompt_column: str | None = None
    unread: Sequence[str] = ()

    def examples(self, column: int) -> list[Prompt]:
        rows = zip(self.prompts, self.cells, strict=True)
        return [turns.answered(prompt, row[column]) if prompt else row[column] for prompt, row in rows]


def optional_columns(prompt: str | None) -> Layout:
    return (*turns.PROMPT_COLUMNS, *([prompt] if prompt else []))


def complete_rows(path: Path, table: Table, prompt: str | None, pairs: bool = False) -> Cells:
    """The rows that fill the layout and the prompt. One without a label must not pass for a negative."""
    named = prompt if prompt and table.filled(prompt) else None
    ignored = prompt == NO_PROMPTS and not named
    asked = turns.PromptColumns() if ignored else turns.prompt_columns(path, table, named, table.layout)
    own = turns.PromptColumns()
    is_question = not pairs and table.layout[0] in turns.QUESTIONS
    if is_question and not named and asked.user and asked.user[0] not in turns.QUESTIONS:
        # The text is the user's own turn, so its input or context follows it, and it answers nothing.
        own, asked = turns.PromptColumns((table.layout[0], *asked.user)), turns.PromptColumns()
    prompts, rows, gaps = [], [], []
    for place, row in table.rows:
        where = f"{path}, {place}"
        opening = _stripped(asked.read(row, where)) if asked.user else ""
        texts = {**row, own.user[0]: own.read(row, where)} if own.user else row
        for values in _alternatives(table.layout, texts):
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
    unread = [name for name in table.columns if name not in (*table.layout, *asked, *own)]
    if not ignored:
        turns.warn_of_unread(path, [name for name in unread if _may_be_prompts(table, name)])
    return Cells(prompts, rows, next(iter(asked), None), unread)


def _alternatives(layout: Layout, row: dict[str, Any]) -> list[tuple[Any, ...]]:
    """A row's values. A multiple-choice question lists its other answers, and gives a pair for each."""
    values = [row.get(name) for name in layout]
    if {*layout} != {*MULTIPLE_CHOICE}:
        return [tuple(values)]
    return list(product(*(value if isinstance(value, list) and value else [value] for value in values)))


def _may_be_prompts(table: Table, name: str) -> bool:
    if name in turns.PROMPT_COLUMNS:
        return table.filled(name)
    cells = [row.get(name) for _, row in table.rows[:100]]
    return 2 * sum(isinstance(cell, str) and len(cell.split()) >= _PROSE_WORDS for cell in cells) > len(cells)


def _stripped(text: Prompt) -> Prompt:
    return text.strip() if isinstance(text, str) else text
