"""Ending a streamed text at a stop string."""

from __future__ import annotations

from collections.abc import Sequence


class Stops:
    """Holds back what could be the start of a stop string, so that no part of one is ever shown."""

    def __init__(self, strings: Sequence[str]) -> None:
        self._strings = [string for string in strings if string]
        self._held = ""
        self.found = False

    def feed(self, text: str, last: bool = False) -> str:
        """What can be shown, now that ``text`` has been written too."""
        text = self._held + text
        starts = [start for string in self._strings if (start := text.find(string)) >= 0]
        if starts:
            self.found = True
            return text[: min(starts)]
        cut = 0
        while cut < len(text) and (last or not any(stop.startswith(text[cut:]) for stop in self._strings)):
            cut += 1
        self._held = text[cut:]
        return text[:cut]
