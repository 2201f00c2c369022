"""CSV, TSV and JSON Lines, as rows of named values."""

from __future__ import annotations

import csv
import io
import json
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from steerx.tables.text import listing, name_key, read_text

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
TABLE_SUFFIXES = (".csv", ".tsv", ".tab", *JSON_SUFFIXES)

_SEPARATORS = "\t,;|"
_NO_SEPARATOR = "\x1f"  # for a single column, whose texts may hold any of those unquoted
_HEADER_LINES = 20  # a title and notes may stand above the header

Layout = tuple[str, ...]  # the columns that a table must have, as `name_key` gives them
Records = list[tuple[int, list[str]]]  # each with the line that it starts on


@dataclass(frozen=True)
class Table:
    layout: Layout
    rows: list[tuple[int, dict[str, Any]]]  # each with its line. Blank rows are left out


def read_table(
    path: Path, layouts: Sequence[Layout], optional: Layout = (), *, advice: str, encoding: str | None
) -> Table:
    """The table in the first of ``layouts`` that it fits. ``advice`` ends the message if it fits none."""
    text = read_text(path, encoding)
    read = _json_lines if path.suffix.lower() in JSON_SUFFIXES else _separated
    try:
        table = read(text, layouts, optional)
    except _MissingColumnsError as error:
        wanted = ", or ".join(" and ".join(map(repr, layout)) for layout in layouts)
        raise ValueError(f"{path} needs the columns {wanted}, but {error}. {advice}") from None
    except ValueError as error:
        raise ValueError(f"{path}, {error}") from error
    if not table.rows:
        raise ValueError(f"{path} has a header and no rows")
    return table


class _MissingColumnsError(ValueError):
    def __init__(self, line: int, names: Collection[str]) -> None:
        super().__init__(f"line {line} has {listing(map(repr, names)) or 'none'}")


def _fitting(layouts: Sequence[Layout], names: Collection[str]) -> Layout | None:
    return next((layout for layout in layouts if all(name in names for name in layout)), None)


def _check_distinct(line: int, names: list[str], wanted: Layout) -> None:
    for name in wanted:
        if names.count(name) > 1:
            raise ValueError(f"line {line}: {names.count(name)} columns are named {name!r}; rename one")


def _json_lines(text: str, layouts: Sequence[Layout], optional: Layout) -> Table:
    wanted = sum(layouts, optional)
    rows, seen = [], dict[str, None]()
    for line, content in enumerate(text.split("\n"), 1):
        if not content.strip():
            continue
        expected = f'line {line}: JSON Lines has one object a line, such as {{"{layouts[0][0]}": "..."}}'
        try:
            record = json.loads(content)
        except (ValueError, RecursionError) as error:
            reason = getattr(error, "msg", error)
            raise ValueError(f"{expected}, but {content.strip()[:40]!r} is not JSON ({reason})") from error
        if not isinstance(record, dict):
            raise ValueError(f"{expected}, not {content.strip()[:40]}")
        names = [name_key(name) for name in record]
        _check_distinct(line, names, wanted)
        seen.update(dict.fromkeys(names))
        rows.append((line, {n: v for n, v in zip(names, record.values(), strict=True) if n in wanted}))
    layout = _fitting(layouts, seen)
    if layout is None:
        raise _MissingColumnsError(rows[0][0], seen)
    return Table(layout, rows)


def _separated(text: str, layouts: Sequence[Layout], optional: Layout) -> Table:
    lines = io.StringIO(text).readlines()
    start, separator, names, layout = _header(lines, layouts)
    _check_distinct(start, names, layout + optional)
    columns = {name: names.index(name) for name in layout + optional if name in names}
    width = max(place for place, name in enumerate(names, 1) if name)
    rows = []
    for line, cells in _body(lines, start, separator, len(names)):
        if any(cell.strip() for cell in cells[width:]) or len(cells) <= max(columns.values()):
            raise ValueError(
                f"line {line}: the header has {width} columns and this row {len(cells)}. A text that holds "
                f"{separator!r} or a line break must be in double quotes"
            )
        row = {name: cells[place].strip() for name, place in columns.items()}
        # Where files were joined, the header comes again.
        again = [*map(name_key, cells)] if name_key(row[layout[-1]]) in names else []
        if not _fitting([layout], again):
            rows.append((line, row))
        elif any(again[place] != name for name, place in columns.items()):
            raise ValueError(f"line {line}: a second header, with its columns in another order")
    return Table(layout, rows)


def _header(lines: list[str], layouts: Sequence[Layout]) -> tuple[int, str, list[str], Layout]:
    """The header's line, separator, names and layout. The separator is the one that reveals the names."""
    tried = []
    for line, content in enumerate(lines[:_HEADER_LINES], 1):
        for separator in (_NO_SEPARATOR, *_SEPARATORS):
            with suppress(csv.Error):
                cells = next(csv.reader([content], delimiter=separator, skipinitialspace=True))
                names = [name_key(cell) for cell in cells]
                if layout := _fitting(layouts, names):
                    return line, separator, names, layout
                tried.append((line, [cell.strip() for cell in cells if cell.strip()]))
    first = min((line for line, cells in tried if cells), default=1)
    raise _MissingColumnsError(first, max((c for line, c in tried if line == first), key=len, default=[]))


def _body(lines: list[str], start: int, separator: str, width: int) -> Records:
    """Spreadsheets quote a TSV's cells, but most programs do not, and then a quote is just text."""
    if separator == "\t" and '"' not in lines[start - 1]:
        plain = _records(lines, start, delimiter=separator, quoting=csv.QUOTE_NONE)
        if all(len(cells) == width for _, cells in plain):
            with suppress(ValueError):
                quoted = _records(lines, start, delimiter=separator)
                if [len(cells) for _, cells in quoted] == [width] * len(plain):
                    return quoted
            return plain
    return _records(lines, start, delimiter=separator)


def _records(lines: list[str], start: int, **dialect: Any) -> Records:
    reader = csv.reader(lines[start:], skipinitialspace=True, strict=True, **dialect)
    records, line = [], start + 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                records.append((line, cells))
            line = start + reader.line_num + 1
    except csv.Error as error:
        raise ValueError(
            f"line {line}: a cell is too long, or its opening quote is not closed at its end ({error}). "
            'Inside quotes, write a quote as ""'
        ) from error
    return records
