"""Putting an export in its place whole, or not at all."""

from __future__ import annotations

import json
import os
import secrets
import shutil
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from steerx._support import storage
from steerx._support.cleanup import finishing

RECORD_FILE = "steerx-export.json"
_STAGE = ".steerx-draft-"  # begins the name of a folder that is being written


def is_gguf(out: Path) -> bool:
    return out.suffix.lower() == ".gguf"


def check_free(out: Path, model_name: str, force: bool, option: str = "force=True") -> None:
    """Raise unless ``out`` is new or empty, or ``force`` is given and it holds an export and no more."""
    if model_name and os.path.isdir(model_name) and Path(model_name).resolve() == out.resolve():
        raise FileExistsError(f"{out} is the model's own folder; name another output")
    if not out.exists() or (out.is_dir() and not is_gguf(out) and not _entries(out)):
        return
    if not (_is_control_vector(out) if is_gguf(out) else _is_export(out)):
        raise FileExistsError(f"{out} exists, and holds more than an earlier export; name another output")
    if not force:
        raise FileExistsError(f"{out} exists; name another output, or replace it with {option}")


def _is_control_vector(file: Path) -> bool:
    """Not a GGUF model. Either gives its architecture first."""
    if not file.is_file():
        return False
    with file.open("rb") as opened:
        return b"controlvector" in opened.read(256)


def _is_export(folder: Path) -> bool:
    with suppress(OSError, ValueError, KeyError, TypeError):
        return {RECORD_FILE, *storage.json_object(folder / RECORD_FILE)["files"]} >= {*_contents(folder)}
    return False


def _entries(folder: Path) -> list[Path]:
    return [path for path in folder.iterdir() if not path.name.startswith(_STAGE)]


def _contents(folder: Path) -> list[str]:
    paths = (path for entry in _entries(folder) for path in (entry, *entry.rglob("*")))
    return sorted(path.relative_to(folder).as_posix() for path in paths)


@contextmanager
def staging(out: Path) -> Iterator[Path]:
    """Where to write first, on the file system of ``out``. Whatever is left there is removed."""
    nearest = next(folder for folder in (out.resolve(), *out.resolve().parents) if folder.is_dir())
    stage = nearest / f"{_STAGE}{secrets.token_hex(8)}"
    with finishing(partial(shutil.rmtree, stage, ignore_errors=True)):
        draft = stage / ("new.gguf" if is_gguf(out) else "new")
        with storage.writing(out):
            (stage if is_gguf(out) else draft).mkdir(parents=True)
        yield draft


def publish(draft: Path, out: Path, record: Mapping[str, Any]) -> None:
    target = out.resolve()
    with storage.writing(out):
        if draft.is_dir():
            (draft / RECORD_FILE).write_text(json.dumps({**record, "files": _contents(draft)}, indent=2))
        if target.is_dir():
            _refill(target, draft)
        else:
            target.parent.mkdir(parents=True, exist_ok=True)
            draft.replace(target)


def _refill(folder: Path, draft: Path) -> None:
    """The folder itself stays, since it may be a mount point or the working directory."""
    old = draft.with_name("old")
    old.mkdir()
    moves = [(path, old / path.name) for path in _entries(folder)]
    moves += [(path, folder / path.name) for path in draft.iterdir()]
    with ExitStack() as undo:
        for source, destination in moves:
            source.rename(destination)
            undo.callback(destination.rename, source)
        undo.pop_all()
