"""Prompts, from a table or from the lines of a text file."""

from __future__ import annotations

from pathlib import Path

from steerx.tables.rows import TABLE_SUFFIXES, Layout, read_table
from steerx.tables.text import cell_text, name_key, read_lines

Prompt = str | list[dict[str, str]]  # a text, or chat messages

_COLUMNS = ("prompt", "messages", "text")


def read_prompts(path: Path, column: str | None = None, *, encoding: str | None = None) -> list[Prompt]:
    """The prompts in order. In JSON Lines they keep their white space, and may be lists of messages."""
    if column is None and path.suffix.lower() not in TABLE_SUFFIXES:
        return [*read_lines(path, encoding)]
    layouts: list[Layout] = [(name_key(name),) for name in ([column] if column else _COLUMNS)]
    advice = "Add a header, name the column with --prompt-column, or use a .txt file with a prompt a line"
    table = read_table(path, layouts, advice=advice, encoding=encoding)
    (name,) = table.layout
    return [_prompt(row.get(name), name, f"{path}, line {line}") for line, row in table.rows]


def _prompt(value: object, column: str, where: str) -> Prompt:
    if value and isinstance(value, list):
        keys = "role", "content"
        if not all(isinstance(m, dict) and all(isinstance(m.get(key), str) for key in keys) for m in value):
            raise ValueError(f'{where}: each message needs a "role" and a "content" that are texts')
        return [{**message, "content": cell_text(message["content"], where)} for message in value]
    text = cell_text(value, where)
    if not text.strip():  # skipping it would put the results out of step with the rows
        raise ValueError(f"{where}: this row has no {column}")
    return text
