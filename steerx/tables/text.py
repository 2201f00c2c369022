"""A file's text, and the spellings of a text or a name that count as one."""

from __future__ import annotations

import json
import re
import unicodedata
from collections.abc import Iterable
from itertools import islice
from pathlib import Path

MAX_BYTES = 2**30
_LISTED = 12  # names in a message


def read_text(path: Path, encoding: str | None) -> str:
    """The content, with "\\n" for every kind of line end."""
    if path.stat().st_size > MAX_BYTES:
        raise ValueError(f"{path} is larger than the limit of {MAX_BYTES >> 30} GiB; split it")
    try:
        text = path.read_text(encoding or "utf-8").replace("\ufeff", "")  # joined files have a mark each
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(
            f"{path}, line {line}: this is not {encoding or 'UTF-8'} text. Save it as CSV, TSV, JSON Lines "
            "or plain text in UTF-8, or name its --encoding"
        ) from error
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise ValueError(f"{path}, line {line}: a NUL character, as in a binary file or another --encoding")
    if not text.strip():
        raise ValueError(f"{path} is empty")
    return text


def read_lines(path: Path, encoding: str | None) -> list[str]:
    """The lines that are not blank."""
    return [tidy(line).strip() for line in read_text(path, encoding).split("\n") if line.strip()]


def tidy(text: str) -> str:
    """Without the differences that a reader cannot see and a tokenizer can."""
    return unicodedata.normalize("NFC", text).replace("\xa0", " ")


def cell_text(value: object, where: str) -> str:
    """A cell or a JSON value as text. What is missing is ""."""
    if value is None or value != value:  # NaN is how pandas writes a missing value
        return ""
    if isinstance(value, list | dict):
        raise ValueError(f"{where}: expected a text, found {json.dumps(value):.60}")
    if not isinstance(value, str):
        return json.dumps(value)
    if re.search("[\ud800-\udfff]", value):
        raise ValueError(f"{where}: the text holds half of a \\u escape pair, as if it had been cut short")
    return tidy(value)


def name_key(name: str) -> str:
    """What the spellings of one column name or label share: " Joy." is "joy", and "1.0" is "1"."""
    key = " ".join(unicodedata.normalize("NFKC", name).casefold().split())
    if re.fullmatch(r"[-+]?\d+(\.\d+|(\.\d+)?e[-+]\d+)", key) and float(key).is_integer():
        return f"{float(key):.0f}"
    return re.sub(r"(?<=\w)\.$", "", key)


def listing(names: Iterable[str]) -> str:
    first = list(islice(names, _LISTED + 1))
    return ", ".join(f"{name:.50}" for name in first[:_LISTED]) + (", ..." if first[_LISTED:] else "")
