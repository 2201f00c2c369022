"""What a file holds, before any column has a meaning. Each format is read by its library."""

from __future__ import annotations

import io
import json
import re
import zipfile
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from steerx._support.extras import require
from steerx.tables.text import check_size, read_bytes, read_text

_LINES_SUFFIXES = (".jsonl", ".ndjson")
_JSON_SUFFIXES = (".json", *_LINES_SUFFIXES)
_SHEET_SUFFIXES = (".xlsx", ".xlsm", ".ods")
TABLE_SUFFIXES = (".csv", ".tsv", ".tab", ".parquet", *_JSON_SUFFIXES, *_SHEET_SUFFIXES)

_JSON_OPENING = re.compile(r'\s*(\{\s*"|\[\s*["\[{])')

Items = list[tuple[str, Any]]  # values, each with its place, such as "line 3"


@dataclass(frozen=True)
class Document:
    """One of the fields after ``path`` is filled."""

    path: Path
    text: str = ""  # CSV, TSV or plain lines
    items: Items = field(default_factory=list)  # a JSON array, JSON Lines or Parquet
    arrays: dict[str, list[Any]] = field(default_factory=dict)  # a JSON object of arrays
    sheets: dict[str, list[list[str]]] = field(default_factory=dict)


def read_document(path: Path, encoding: str | None) -> Document:
    """The suffix tells the format. Without one, as for a pipe, it is JSON if it begins as JSON does."""
    suffix = path.suffix.lower()
    if suffix == ".parquet":
        document = Document(path, items=numbered("row", _parquet(path)))
    elif suffix in _SHEET_SUFFIXES:
        document = Document(path, sheets=_sheets(path))
    else:
        text = read_text(path, encoding)
        is_json = suffix in _JSON_SUFFIXES or (not suffix and _JSON_OPENING.match(text))
        document = _json(path, text) if is_json else Document(path, text)
    if document == Document(path):
        raise ValueError(f"{path} is empty")
    return document


def numbered(unit: str, values: Iterable[Any]) -> Items:
    return [(f"{unit} {number}", value) for number, value in enumerate(values, 1)]


def is_conversation(value: object) -> bool:
    first = value[0] if isinstance(value, list) and value else None
    return isinstance(first, dict) and ("role" in first or {"from", "value"} <= first.keys())


def _json(path: Path, text: str) -> Document:
    """One JSON value, or one on each line: both are saved under both suffixes."""
    line = 1
    try:
        try:
            whole = json.loads(text)
        except json.JSONDecodeError as error:
            if "\n" in text[: error.pos].strip() or not text[: error.pos].strip().endswith(("}", "]", '"')):
                raise
            items = []
            for line, content in enumerate(text.split("\n"), 1):
                if content.strip():
                    items.append((f"line {line}", json.loads(content)))
            return Document(path, items=items)
    except (ValueError, RecursionError) as error:
        line += getattr(error, "lineno", 1) - 1
        raise ValueError(f"{path}, line {line}: this is not JSON ({getattr(error, 'msg', error)})") from error
    if isinstance(whole, list) and not is_conversation(whole):
        return Document(path, items=numbered("item", whole))
    if isinstance(whole, dict) and path.suffix.lower() not in _LINES_SUFFIXES and (arrays := _arrays(whole)):
        return Document(path, arrays=arrays)
    return Document(path, items=[("line 1", whole)])


def _arrays(whole: dict[str, Any]) -> dict[str, list[Any]]:
    arrays = {}
    for name, value in whole.items():
        if isinstance(value, dict) and all(map(str.isdecimal, value)):  # a column, as pandas writes it
            value = list(value.values())
        if isinstance(value, list) and value and not is_conversation(value):
            arrays[name] = value
    return arrays


def _parquet(path: Path) -> list[dict[str, Any]]:
    arrow, parquet = require("pyarrow", "tables"), require("pyarrow.parquet", "tables")
    content, rows, size = read_bytes(path), [], 0
    try:
        for batch in parquet.ParquetFile(io.BytesIO(content)).iter_batches(1024):
            size += batch.nbytes
            check_size(path, size)
            rows += batch.to_pylist()
    except (arrow.ArrowException, OSError, UnicodeError) as error:
        raise ValueError(f"{path} is damaged, or is not Parquet ({error})") from error
    return rows


def _sheets(path: Path) -> dict[str, list[list[str]]]:
    calamine, content = require("python_calamine", "tables"), read_bytes(path)
    try:
        check_size(path, sum(part.file_size for part in zipfile.ZipFile(io.BytesIO(content)).infolist()))
        book = calamine.CalamineWorkbook.from_filelike(io.BytesIO(content))
        sheets = {
            name: book.get_sheet_by_name(name, load_merged_cells=False).to_python(False)
            for name in book.sheet_names
        }
    except (calamine.CalamineError, zipfile.BadZipFile) as error:
        raise ValueError(f"{path} is damaged, has a password, or is not a spreadsheet ({error})") from error
    return {name: [[*map(_shown, row)] for row in rows] for name, rows in sheets.items() if rows}


def _shown(cell: object) -> str:
    """A spreadsheet keeps 12 as 12.0."""
    return f"{cell:.15g}" if isinstance(cell, float) else str(cell)
