"""A bulk run's JSON Lines, which are written as the texts come and from which the run resumes."""

from __future__ import annotations

import hashlib
import json
import os
import sys
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from steerx.cli.outputs import prepared


@dataclass(frozen=True)
class Journal:
    path: Path
    run: str  # digests of what the texts depend on, which every row carries
    done: int = 0  # rows
    size: int = 0  # their bytes
    seen: tuple[int, int] | None = None  # the file's size and time when it was read, unless it had no content


def run_part(facts: Any) -> str:
    return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()[:12]


def open_journal(path: Path, run: str, force: bool) -> Journal:
    """How far the run got in ``path``. Other content is refused, unless ``force``. Nothing is written yet.

    ``run`` may be only the beginning of the rows' digest, to refuse a file before the rest is known.
    """
    if not path.exists():
        return Journal(path, run)
    done = size = 0
    with path.open("rb") as file:
        seen = _version(file)
        for line in file:
            opening = json.dumps({"index": done, "run": run}).encode()[:-2]
            if not line.endswith(b"\n") and opening.startswith(line[: len(opening)]):  # torn
                break
            if not (line.startswith(opening) and _is_json(line)):
                if force:
                    break
                cause = "was made with other prompts or settings, with another model, or not by steerx"
                cause = f"was changed at line {done + 1}" if done or line.startswith(opening) else cause
                raise FileExistsError(
                    f"cannot resume {path}, which {cause}; name another output, or replace it by --force"
                )
            done, size = done + 1, size + len(line)
    return Journal(path, run, done, size, seen)


def write(journal: Journal, rows: Iterable[dict[str, Any]]) -> None:
    """Add the rows after those that are done. What else the file holds stays until the first is ready."""
    size = journal.size
    with ExitStack() as stack:
        file = None
        for index, row in enumerate(rows, journal.done):
            file = file or _taken(journal, stack.enter_context(prepared(journal.path).open("ab")))
            now = os.fstat(file.fileno())
            if now.st_size != size or not now.st_nlink:
                raise OSError(f"{journal.path} was changed or removed during the run")
            line = json.dumps({"index": index, "run": journal.run, **row}, ensure_ascii=False)
            size += file.write(f"{line}\n".encode())
            file.flush()


def finish(journal: Journal) -> None:
    """Drop what follows the rows of a run that is complete."""
    if journal.seen and journal.seen[0] > journal.size:
        with journal.path.open("ab") as file:
            _taken(journal, file)


def _taken(journal: Journal, file: BinaryIO) -> BinaryIO:
    """The file, cut back to the rows that are done, and locked until it is closed."""
    if _is_locked(file) or _version(file) != journal.seen:
        raise FileExistsError(
            f"another run is writing {journal.path}, or has written it since this one began"
        )
    file.truncate(journal.size)
    return file


def _is_locked(file: BinaryIO) -> bool:
    """Take the file's lock, unless another run has it. Without locks, the checks of its size remain."""
    if sys.platform != "win32":
        import fcntl

        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:  # some network file systems have none
            return isinstance(error, BlockingIOError)
    return False


def _version(file: BinaryIO) -> tuple[int, int] | None:
    status = os.fstat(file.fileno())
    return (status.st_size, status.st_mtime_ns) if status.st_size else None


def _is_json(line: bytes) -> bool:
    try:
        json.loads(line)
    except ValueError:
        return False
    return True
