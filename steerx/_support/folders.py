"""Folders that a saved file names. The file holds them relative to itself, and shows no absolute path."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

Place = list[str | int]  # the keys and indices that lead to a value in the settings


class Folder(str):
    """An absolute path in a control's settings."""


def pinned(name: str | None) -> str | None:
    """A model's hub id, or its `Folder`: the working directory may have changed by the time of a save."""
    if name and os.path.isdir(name):
        return Folder(os.path.realpath(name))
    return Folder(name) if name and os.path.isabs(name) else name or None


def short_name(name: str) -> str:
    """For a page that may be shared: a hub id, or only the last part of a path."""
    return Path(name).resolve().name if os.path.exists(name) else name


def made_relative(settings: Any, base: Path, places: list[Place], at: tuple[Any, ...] = ()) -> Any:
    """A copy whose folders are as seen from ``base``. Their places are added to ``places``."""
    if isinstance(settings, Folder):
        places.append([*at])
        return _relative(Path(settings), base)
    if isinstance(settings, dict):
        return {key: made_relative(each, base, places, (*at, str(key))) for key, each in settings.items()}
    if isinstance(settings, list | tuple):
        return [made_relative(each, base, places, (*at, index)) for index, each in enumerate(settings)]
    return settings


def make_absolute(settings: Any, base: Path, places: list[Place]) -> None:
    try:
        for *outer, last in places:
            holder = settings
            for key in outer:
                holder = holder[key]
            holder[last] = Folder(os.path.normpath(base / os.path.expanduser(holder[last])))
    except (LookupError, TypeError, ValueError) as error:
        raise ValueError("its list of folders is damaged") from error


def _relative(folder: Path, base: Path) -> str:
    home = Path(os.path.realpath(os.path.expanduser("~")))
    if folder.is_relative_to(home) and not base.is_relative_to(home):  # the way there spells the user's name
        return Path("~", folder.relative_to(home)).as_posix()
    if folder.anchor != base.anchor:  # another drive
        return f"./{folder.name}"
    way = Path(os.path.relpath(folder, base)).as_posix()
    return way if way.startswith(".") else f"./{way}"
