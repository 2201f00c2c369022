"""Progress bars that count texts."""

from collections.abc import Iterable
from typing import Any

from tqdm.auto import tqdm


def progress_bar(
    title: str, total: int | None, progress: bool | None, done: int = 0, texts: Iterable[Any] | None = None
) -> tqdm:
    """With ``progress`` None, it shows on a terminal or in a notebook only."""
    hidden = None if progress is None else not progress
    return tqdm(texts, title, total, initial=done, leave=False, disable=hidden, unit="text")
