"""Prompts, from a table, a JSON array or the lines of a text file."""

from __future__ import annotations

from pathlib import Path

from steerx.tables.documents import TABLE_SUFFIXES, Document, read_document
from steerx.tables.rows import Layout, read_table, starts_with_header
from steerx.tables.text import lines_of, name_key
from steerx.tables.turns import PROMPT_COLUMNS, QUESTIONS, Prompt, prompt_columns

_COLUMNS = ("prompt", "messages", "text", *QUESTIONS[1:], "prompts", "questions")
_ADVICE = "Add a header, name the column with --prompt-column, or use a .txt file with a prompt a line"


def read_prompts(
    path: Path, column: str | None = None, *, encoding: str | None = None, column_required: bool = True
) -> list[Prompt]:
    """The prompts in order. In JSON they keep their white space, and may be lists of messages.

    A column ``input`` or ``context`` follows the prompt, and ``system`` is its system prompt. Without
    ``column_required``, a file that lacks ``column`` is read as if none were named.
    """
    required = bool(column and column_required)
    names = [*([column] if column else []), *([] if required else _COLUMNS)]
    layouts: list[Layout] = [(name_key(name),) for name in names]
    document = read_document(path, encoding)
    if not required and is_plain(document, layouts):
        return [*lines_of(document.text)]
    table = read_table(document, layouts, PROMPT_COLUMNS, advice=_ADVICE)
    columns = prompt_columns(path, table, table.layout[0], ())
    prompts = [columns.read(row, f"{path}, {place}") for place, row in table.rows]
    if not all(prompts):  # skipping it would put the results out of step with the rows
        raise ValueError(f"{path}, {table.rows[prompts.index('')][0]}: this row has no {table.layout[0]}")
    return prompts


def is_plain(document: Document, layouts: list[Layout]) -> bool:
    """Whether it has a text on each line. A pipe has no suffix, so its first line tells."""
    suffix = document.path.suffix.lower()
    if not document.text or suffix in TABLE_SUFFIXES:
        return False
    return bool(suffix) or not starts_with_header(document.text, layouts)
