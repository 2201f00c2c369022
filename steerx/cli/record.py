"""The record of a fit, which lies beside its control: what it was made from, and how it did."""

from __future__ import annotations

import hashlib
import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from steerx._support import storage
from steerx.cli import console

RECORD_FILE = "steerx-fit.json"
DRAFT_FOLDER = "steerx-unfinished"  # holds a new fit until it is ready to replace the one beside it


def save(folder: Path, control: Any, record: dict[str, Any]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    control.save(folder / storage.CONTROL_FILE)
    content = json.dumps({**record, "control_sha256": digest(folder / storage.CONTROL_FILE)}, indent=2)
    storage.write_atomically(folder / RECORD_FILE, f"{content}\n".encode())


def discard_draft(folder: Path) -> None:
    with suppress(OSError):  # there may be none, or the user may have put other files in it
        for name in storage.CONTROL_FILE, RECORD_FILE:
            (folder / DRAFT_FOLDER / name).unlink()
        (folder / DRAFT_FOLDER).rmdir()


def read(control: Path) -> dict[str, Any] | None:
    """The record of this folder or file. None if it has none, or the control was replaced since."""
    file = Path(storage.control_file(control))
    path = file.parent / RECORD_FILE
    with suppress(FileNotFoundError):
        try:
            record = json.loads(path.read_bytes())
            if record["control_sha256"] == digest(file):
                found = {name: record[name] for name in ("method", "examples", "held_out", "kl")}
                # Version 1 has none of these, and its fits were finished by their calibration.
                later = {"instruction": None, "choice": None, "finished": found["kl"] is not None}
                return found | {name: record.get(name, usual) for name, usual in later.items()}
        except (ValueError, KeyError, TypeError):
            console.warn(f"{path} is damaged, and is ignored")
    return None


def digest(file: Path) -> str:
    return hashlib.sha256(file.read_bytes()).hexdigest()
