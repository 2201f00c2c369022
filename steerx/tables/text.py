"""A file's text, and the spellings of a text or a name that count as one."""

from __future__ import annotations

import io
import json
import re
import sys
import unicodedata
from collections.abc import Iterable
from functools import lru_cache
from itertools import islice
from pathlib import Path

from steerx._support import lfs

MAX_BYTES = 2**30
_LISTED = 12  # names in a message
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t", "\\": "\\", '"': '"', "'": "'"}
_TEMPLATE_MARK = re.compile(r"<\|\w+\|>|<start_of_turn>|\[INST\]")


def read_bytes(path: Path) -> bytes:
    """The content of a file or a pipe, or of standard input for "-"."""
    if str(path) == "-":
        content = sys.stdin.buffer.read(MAX_BYTES + 1)
    else:
        check_size(path, path.stat().st_size)
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    check_size(path, len(content))  # a pipe tells no size beforehand
    lfs.check_content(path, content)
    return content


def check_size(path: Path, size: int) -> None:
    if size > MAX_BYTES:
        raise ValueError(f"{path} is larger than the limit of {MAX_BYTES >> 30} GiB; split it")


def read_text(path: Path, encoding: str | None) -> str:
    """The content, with "\\n" for every kind of line end."""
    try:
        text = io.TextIOWrapper(io.BytesIO(read_bytes(path)), encoding or "utf-8").read()
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(
            f"{path}, line {line}: this is not {encoding or 'UTF-8'} text. Save it as CSV, TSV, JSON "
            "or plain text in UTF-8, or name its --encoding"
        ) from error
    text = text.replace("\ufeff", "")  # joined files have a mark each
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise ValueError(f"{path}, line {line}: a NUL character, as in a binary file or another --encoding")
    if not text.strip():
        raise ValueError(f"{path} is empty")
    return text


def lines_of(text: str) -> list[str]:
    r"""The lines that are not blank.

    llama.cpp's files write a line break as ``\n``. They are known by having one in every line or beside a
    chat template's marks. In any other file a backslash is text, as in ``C:\new``.
    """
    lines = [tidy(line).strip() for line in text.split("\n") if line.strip()]
    broken = [line for line in lines if "\\n" in line]
    if len(broken) == len(lines) > 1 or any(map(_TEMPLATE_MARK.search, broken)):
        return [re.sub(r"\\(.)", lambda found: _ESCAPES.get(found[1], found[0]), line) for line in lines]
    return lines


def tidy(text: str) -> str:
    """Without the differences that a reader cannot see and a tokenizer can."""
    return unicodedata.normalize("NFC", text).replace("\xa0", " ")


def cell_text(value: object, where: str) -> str:
    """A cell or a JSON value as text. What is missing is ""."""
    if value is None or value != value:  # NaN is how pandas writes a missing value
        return ""
    if isinstance(value, list | dict | bytes):
        raise ValueError(f"{where}: expected a text, found {json.dumps(value, default=str):.60}")
    if not isinstance(value, str):
        return json.dumps(value) if isinstance(value, int | float) else str(value)
    if re.search("[\ud800-\udfff]", value):
        raise ValueError(f"{where}: the text holds half of a \\u escape pair, as if it had been cut short")
    return tidy(value)


@lru_cache(maxsize=4096)
def name_key(name: str) -> str:
    """What the spellings of one column name or label share: " Joy." is "joy", and "1.0" is "1"."""
    key = " ".join(unicodedata.normalize("NFKC", name).casefold().split())
    if re.fullmatch(r"[-+]?\d+(\.\d+|(\.\d+)?e[-+]\d+)", key) and float(key).is_integer():
        return f"{float(key):.0f}"
    return re.sub(r"(?<=\w)\.$", "", key)


def listing(names: Iterable[str]) -> str:
    first = list(islice(names, _LISTED + 1))
    return ", ".join(f"{name:.50}" for name in first[:_LISTED]) + (", ..." if first[_LISTED:] else "")
