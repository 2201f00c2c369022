"""Showing answers on a terminal as they are written: one, or two side by side."""

from __future__ import annotations

import shutil
import sys
from collections.abc import Iterable, Sequence

from steerx._support.terminal import harmless, table
from steerx.cli import console
from steerx.serving.jobs import Update

_CUT = "(cut off; --tokens allows more)"


def show_one(updates: Iterable[Update]) -> None:
    """The answer goes to stdout, and any reasoning to stderr."""
    reasons, finish = False, None
    try:
        for update in updates:
            print(harmless(update.reasoning), end="", file=sys.stderr, flush=True)
            if reasons and update.text:
                console.note("\n")
            reasons, finish = bool(update.reasoning or reasons) and not update.text, update.finish
            console.show_written(update.text)
    finally:
        print(flush=True)
    if finish == "length":
        console.note(_CUT)


def show_two(updates: Iterable[tuple[int, Update]], titles: Sequence[str]) -> None:
    """Two columns. While they grow, as many of their last lines as fit the screen are drawn over and over."""
    reasonings, texts, drawn = ["", ""], ["", ""], 0

    def columns() -> str:
        width = max(10, (shutil.get_terminal_size().columns - 8) // 2)
        cells = (text.strip() or reasoning for text, reasoning in zip(texts, reasonings, strict=True))
        return table([list(cells)], [title[: width - 2].ljust(width - 2) for title in titles], wrap=width)

    def draw(lines: list[str]) -> int:
        print(
            f"\x1b[{drawn}F\x1b[J" if drawn else "",
            *(f"{line}\n" for line in lines),
            sep="",
            end="",
            flush=True,
        )
        return len(lines)

    try:
        for side, update in updates:
            reasonings[side] += update.reasoning
            texts[side] += update.text + (f"\n{_CUT}" if update.finish == "length" else "")
            if sys.stdout.isatty():
                drawn = draw(columns().split("\n")[1 - shutil.get_terminal_size().lines :])
    finally:
        draw(columns().split("\n"))
