"""The types of the options' values."""

from __future__ import annotations

import json
import math
import os
from argparse import ArgumentTypeError
from collections.abc import Callable
from pathlib import Path
from typing import Any


def _checked(convert: Callable[[str], Any], holds: Callable[[Any], Any], what: str) -> Callable[[str], Any]:
    def parse(word: str) -> Any:
        try:
            if holds(value := convert(word)):
                return value
        except (ValueError, LookupError):
            pass
        raise ArgumentTypeError(f"must be {what}, got {word!r}")

    return parse


def _several(convert: Callable[[str], Any]) -> Callable[[str], list[Any]]:
    return lambda word: [convert(part) for part in word.split(",")]


text = _checked(str, str.strip, "a text that is not blank")
count = _checked(int, lambda n: n >= 1, "a whole number from 1 up")
whole = _checked(int, lambda n: 0 <= n < 2**63, "a whole number from 0 up")
port = _checked(int, lambda n: 0 <= n < 2**16, "a port from 0 to 65535")
number = _checked(float, math.isfinite, "a finite number")
above_zero = _checked(float, lambda x: 0 < x < math.inf, "a number above 0")
from_zero = _checked(float, lambda x: 0 <= x < math.inf, "a number from 0 up")
share = _checked(float, lambda x: 0 < x <= 1, "above 0 and at most 1")
encoding = _checked(str, lambda name: "a".encode(name), "an encoding, such as cp1252 or utf-16")
numbers = _several(number)
layers = _checked(
    lambda word: word if word == "all" else _several(int)(word), bool, "blocks, such as 6,8, or all"
)


def setting(word: str) -> tuple[str, Any]:
    """NAME=VALUE. The value is JSON if it can be, also with Python's True, False and None, and else text."""
    name, equals, value = word.partition("=")
    if not (equals and name.isidentifier()):
        raise ArgumentTypeError(f"must be NAME=VALUE, got {word!r}")
    try:
        return name, json.loads({"True": "true", "False": "false", "None": "null"}.get(value, value))
    except ValueError:
        return name, value


def path(word: str) -> Path:
    return Path(text(word))


file = _checked(lambda word: not word.endswith(("/", os.sep)) and path(word), bool, "a file, not a folder")
