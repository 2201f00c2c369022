"""A document as rows of named values."""

from __future__ import annotations

import io
import json
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from steerx.tables import separated
from steerx.tables.documents import Document, Items, is_conversation, numbered
from steerx.tables.text import listing, name_key

_HEADER_LINES = 20  # a title and notes may stand above the header

Layout = tuple[str, ...]  # the columns that a table must have, as `name_key` gives them
Row = dict[str, Any]


@dataclass(frozen=True)
class Table:
    layout: Layout
    rows: list[tuple[str, Row]]  # each with its place, such as "line 3". Blank rows are left out

    def filled(self, column: str) -> bool:
        return any(row.get(column) and row[column] == row[column] for _, row in self.rows)  # NaN is a gap

    @property
    def columns(self) -> list[str]:
        return list({name: None for _, row in self.rows for name in row})


def read_table(document: Document, layouts: Sequence[Layout], optional: Layout = (), *, advice: str) -> Table:
    """The table in the first of ``layouts`` that it fits. ``advice`` ends the message if it fits none.

    Bare texts fill a layout of one column, and bare pairs the columns positive and negative.
    """
    try:
        if document.text:
            table = _separated(document.text, layouts, optional)
        elif document.items:
            table = _items(document.items, layouts, optional)
        elif document.arrays:
            table = _arrays(document.arrays, layouts, optional)
        else:
            table = _only(document.sheets, lambda name: _sheet(document.sheets[name], layouts, optional))
    except MissingColumnsError as error:
        usual = layouts[: 3 if len(layouts[0]) == 1 else 2]
        wanted = ", or ".join(" and ".join(map(repr, layout)) for layout in usual)
        message = f"{document.path} needs the columns {wanted}, but {error}. {advice}"
        raise MissingColumnsError(message) from None
    except ValueError as error:
        raise ValueError(f"{document.path}, {error}") from error
    if not table.rows:
        raise ValueError(f"{document.path} has a header and no rows")
    return table


def starts_with_header(text: str, layouts: Sequence[Layout]) -> bool:
    first = text.lstrip().partition("\n")[0]
    return any(fitting(layouts, [*map(name_key, cells)]) for _, cells in separated.splits(first))


def fitting(layouts: Sequence[Layout], names: Collection[str]) -> Layout | None:
    return next((layout for layout in layouts if all(name in names for name in layout)), None)


class MissingColumnsError(ValueError):
    pass


def _missing(place: str, names: Iterable[str]) -> MissingColumnsError:
    return MissingColumnsError(f"{place} has {listing(map(repr, names)) or 'none'}")


def _check_distinct(place: str, names: list[str], wanted: Layout) -> None:
    for name in wanted:
        if names.count(name) > 1:
            raise ValueError(f"{place}: {names.count(name)} columns are named {name!r}; rename one")


def _items(items: Items, layouts: Sequence[Layout], optional: Layout) -> Table:
    wanted = sum(layouts, optional)
    rows, seen = [], dict[str, None]()
    for place, value in items:
        record = _record(place, value, layouts)
        names = [name_key(name) for name in record]
        if len({*names}) < len(names):
            _check_distinct(place, names, wanted)
        seen.update(dict.fromkeys(names))
        rows.append((place, dict(zip(names, record.values(), strict=True))))
    layout = fitting(layouts, seen)
    if layout is None:
        raise _missing(rows[0][0], seen)
    return Table(layout, rows)


def _record(place: str, value: Any, layouts: Sequence[Layout]) -> Row:
    if isinstance(value, dict):
        return value
    is_text = not isinstance(value, list) or is_conversation(value)
    if is_text and len(layouts[0]) == 1:
        return {layouts[0][0]: value}
    if not is_text and len(value) == 2:
        return {"positive": value[0], "negative": value[1]}
    raise MissingColumnsError(f"{place} is {json.dumps(value, default=str):.40}")


def _arrays(arrays: dict[str, list[Any]], layouts: Sequence[Layout], optional: Layout) -> Table:
    """The arrays are the columns, or one of them holds the rows."""
    named = {name_key(name): values for name, values in arrays.items()}
    layout = fitting(layouts, named)
    if layout and not isinstance(named[layout[0]][0], dict):
        length = len(named[layout[0]])
        for name in layout + optional:
            if name in named and len(named[name]) != length:
                raise ValueError(
                    f"the array {layout[0]!r} has {length} items, but {name!r} {len(named[name])}"
                )
        columns = {name: values for name, values in arrays.items() if len(values) == length}
        rows = (dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))
        return _items(numbered("item", rows), layouts, optional)
    return _only(arrays, lambda name: _items(numbered(f"{name!r} item", arrays[name]), layouts, optional))


def _only(parts: Collection[str], read: Callable[[str], Table]) -> Table:
    """The one sheet or array that fits a layout. Among a data set's splits, that is the training split."""
    tables, errors = dict[str, Table](), []
    for name in parts:
        try:
            tables[name_key(name)] = read(name)
        except MissingColumnsError as error:
            errors.append(error)
    if not tables:
        raise MissingColumnsError("; ".join(map(str, errors[:3])))
    if len(tables) > 1 and "train" not in tables:
        raise ValueError(
            f"{listing(map(repr, tables))} each hold rows; save the one to read as a file of its own"
        )
    return tables.get("train") or tables.popitem()[1]


def _sheet(rows: list[list[str]], layouts: Sequence[Layout], optional: Layout) -> Table:
    tried = [(number, "", cells) for number, cells in enumerate(rows[:_HEADER_LINES], 1)]
    start, _, names, layout = _header("row", tried, layouts)
    body = [(number, cells) for number, cells in enumerate(rows[start:], start + 1) if "".join(cells).strip()]
    _check_distinct(f"row {start}", names, layout + optional)
    return _under_header("row", names, body, layout, optional)


def _separated(text: str, layouts: Sequence[Layout], optional: Layout) -> Table:
    lines = io.StringIO(text).readlines()
    numbers = enumerate(lines[:_HEADER_LINES], 1)
    tried = [(number, *split) for number, line in numbers for split in separated.splits(line)]
    start, separator, names, layout = _header("line", tried, layouts)
    _check_distinct(f"line {start}", names, layout + optional)
    width = max(place for place, name in enumerate(names, 1) if name)
    needed = max(place for place, name in enumerate(names, 1) if name in layout + optional)
    body = separated.body(lines, start, separator, len(names))
    for line, cells in body:
        if any(cell.strip() for cell in cells[width:]) or len(cells) < needed:
            raise ValueError(
                f"line {line}: the header has {width} columns and this row {len(cells)}. A text that holds "
                f"{separator!r} or a line break must be in double quotes"
            )
    return _under_header("line", names, body, layout, optional)


def _header(
    unit: str, tried: list[tuple[int, str, list[str]]], layouts: Sequence[Layout]
) -> tuple[int, str, list[str], Layout]:
    """The header's number, separator, names and layout. The separator is the one that reveals the names."""
    for number, separator, cells in tried:
        names = [name_key(cell) for cell in cells]
        if layout := fitting(layouts, names):
            return number, separator, names, layout
    filled = [(number, [cell.strip() for cell in cells if cell.strip()]) for number, _, cells in tried]
    first = min((number for number, cells in filled if cells), default=1)
    widest = max((cells for number, cells in filled if number == first), key=len, default=[])
    raise _missing(f"{unit} {first}", widest)


def _under_header(
    unit: str, names: list[str], body: separated.Records, layout: Layout, optional: Layout
) -> Table:
    columns = {name: names.index(name) for name in layout + optional if name in names}
    rows = []
    for number, cells in body:
        row = {name: cell.strip() for name, cell in zip(names, cells, strict=False) if name}
        # Where files were joined, the header comes again.
        again = [*map(name_key, cells)] if name_key(row[layout[-1]]) in names else []
        if not fitting([layout], again):
            rows.append((f"{unit} {number}", row))
        elif any(again[place] != name for name, place in columns.items()):
            raise ValueError(f"{unit} {number}: a second header, with its columns in another order")
    return Table(layout, rows)
