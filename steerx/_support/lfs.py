"""Git LFS pointers, which a clone without git-lfs has in the place of its large files."""

from __future__ import annotations

import os

_OPENING = b"version https://git-lfs"


def check_content(name: object, content: bytes) -> None:
    if content.startswith(_OPENING):
        raise ValueError(
            f"{name} is a Git LFS pointer, not the file itself; run `git lfs pull` in its repository"
        )


def check_file(path: str | os.PathLike[str]) -> None:
    if os.path.isfile(path):
        with open(path, "rb") as file:
            check_content(os.path.basename(path), file.read(len(_OPENING)))
