"""CSV and TSV, as lists of cells."""

from __future__ import annotations

import csv
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

_SEPARATORS = "\t,;|"
_NO_SEPARATOR = "\x1f"  # for a single column, whose texts may hold any of those unquoted

Records = list[tuple[int, list[str]]]  # each with the line that it starts on


def splits(line: str) -> Iterator[tuple[str, list[str]]]:
    """Each separator, with the cells that it makes of one line."""
    for separator in (_NO_SEPARATOR, *_SEPARATORS):
        with suppress(csv.Error):
            yield separator, next(csv.reader([line], delimiter=separator, skipinitialspace=True))


def body(lines: list[str], start: int, separator: str, width: int) -> Records:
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
