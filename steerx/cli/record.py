"""The record of a fit, which lies beside its control: the examples' counts, the accuracy and the KL."""

from __future__ import annotations

import hashlib
import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from steerx._support import storage
from steerx.cli import console

RECORD_FILE = "steerx-fit.json"


def save(folder: Path, control: Any, record: dict[str, Any]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    control.save(folder / storage.CONTROL_FILE)
    content = json.dumps({**record, "control_sha256": digest(folder / storage.CONTROL_FILE)}, indent=2)
    storage.write_atomically(folder / RECORD_FILE, f"{content}\n".encode())


def read(control: Path) -> dict[str, Any] | None:
    """The record of this folder or file. None if it has none, or the control was replaced since."""
    file = Path(storage.control_file(control))
    path = file.parent / RECORD_FILE
    with suppress(FileNotFoundError):
        try:
            record = json.loads(path.read_bytes())
            if record["control_sha256"] == digest(file):
                return {name: record[name] for name in ("method", "examples", "held_out", "kl")}
        except (ValueError, KeyError, TypeError):
            console.warn(f"{path} is damaged, and is ignored")
    return None


def digest(file: Path) -> str:
    return hashlib.sha256(file.read_bytes()).hexdigest()
