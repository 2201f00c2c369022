"""A bulk run's JSON Lines, which are written as the texts come and from which the run resumes."""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from steerx.cli.outputs import prepared
from steerx.tables import Prompt


@dataclass(frozen=True)
class Journal:
    path: Path
    run: str  # a digest of the prompts and the settings, which every row carries
    done: int = 0  # rows
    size: int = 0  # their bytes


def open_journal(path: Path, prompts: Sequence[Prompt], settings: Any, afresh: bool) -> Journal:
    """How far the same run got in ``path``. Any other content is refused. Nothing is written yet."""
    run = hashlib.sha256(json.dumps([prompts, settings], sort_keys=True).encode()).hexdigest()[:16]
    done = size = 0
    if path.exists() and not afresh:
        with path.open("rb") as file:
            for line in file:
                opening = json.dumps({"index": done, "run": run}).encode()[:-1]
                torn = not line.endswith(b"\n")
                if torn and line.startswith(opening[: len(line)]):
                    break
                if not (line.startswith(opening) and _is_json(line)):
                    cause = "was made with other prompts or settings, or not by steerx"
                    cause = f"was changed at line {done + 1}" if done or line.startswith(opening) else cause
                    raise FileExistsError(
                        f"cannot resume {path}, which {cause}; name another output, or replace it by --force"
                    )
                done, size = done + 1, size + len(line)
    return Journal(path, run, done, size)


def write(journal: Journal, rows: Iterable[dict[str, Any]]) -> None:
    """Add the rows after those that are done. What else the file holds stays until the first is ready."""
    size = journal.size
    for index, row in enumerate(rows, journal.done):
        line = json.dumps({"index": index, "run": journal.run, **row}, ensure_ascii=False)
        with (prepared(journal.path) if index == journal.done else journal.path).open("ab") as file:
            if index == journal.done:
                file.truncate(min(size, file.tell()))
            if os.fstat(file.fileno()).st_size != size:
                raise OSError(f"{journal.path} was changed during the run; is another run writing it?")
            size += file.write(f"{line}\n".encode())


def _is_json(line: bytes) -> bool:
    try:
        json.loads(line)
    except ValueError:
        return False
    return True
