"""Checking an output before the long work, so that neither that work nor an older file is lost."""

from __future__ import annotations

import os
from argparse import Namespace
from pathlib import Path

from steerx.cli import console


def check_output(path: Path, options: Namespace, *, resumes: bool = False) -> None:
    if not console.is_first():
        return
    if path.exists():
        if not path.is_file():
            raise OSError(f"{path} is a folder or a device; name a file")
        if any(source.exists() and path.samefile(source) for source in _inputs(options)):
            raise FileExistsError(f"{path} is one of the inputs; name another output")
        if not (options.force or resumes):
            raise FileExistsError(f"{path} exists; name another output, or replace it with --force")
    nearest = next(folder for folder in path.resolve().parents if folder.exists())
    if not nearest.is_dir():
        raise NotADirectoryError(f"cannot write {path}: {nearest} is not a folder")
    if not os.access(nearest, os.W_OK | os.X_OK) or (path.exists() and not os.access(path, os.W_OK)):
        raise PermissionError(f"cannot write {path}: permission denied")


def prepared(path: Path) -> Path:
    path.resolve().parent.mkdir(parents=True, exist_ok=True)
    return path


def _inputs(options: Namespace) -> list[Path]:
    """The files that the command reads, and those in the folders that it reads."""
    given = vars(options)
    names = [
        *given.get("data", ()),
        *given.get("control", ()),
        *map(given.get, ("prompts", "model", "scorer", "probe")),
    ]
    sources = [Path(name) for name in names if name]
    weights = (file for source in sources for file in source.glob("*.safetensors"))
    return [*sources, *weights]
