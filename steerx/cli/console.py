"""Results go to stdout and all else to stderr. Under torchrun only the first rank speaks."""

from __future__ import annotations

import io
import json
import os
import sys
from argparse import Namespace
from typing import Any

from steerx._support.errors import TransferError
from steerx._support.terminal import harmless

_EXPECTED = OSError, ValueError, TypeError, RuntimeError, ImportError


def is_launched() -> bool:
    """Whether torchrun started this process. A cluster may set RANK and WORLD_SIZE for other reasons."""
    return all(name in os.environ for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR"))


def is_first() -> bool:
    return not is_launched() or os.environ["RANK"] == "0"


def progress(options: Namespace) -> bool:
    """Whether to show progress bars."""
    return is_first() and (sys.stderr.isatty() if options.progress is None else options.progress)


def show(text: object) -> None:
    if is_first():
        print(harmless(text), flush=True)


def show_written(text: str) -> None:
    """Print a model's text. A pipe gets it exactly."""
    if is_first():
        print(harmless(text) if sys.stdout.isatty() else text, end="", flush=True)


def show_result(options: Namespace, result: Any, text: object) -> None:
    show(json.dumps(result, indent=2, allow_nan=False) if options.json else text)


def note(text: str) -> None:
    if is_first():
        print(harmless(text), file=sys.stderr, flush=True)


def status(options: Namespace, text: str) -> None:
    if progress(options):
        note(f"{text} ...")


def warn(message: object) -> None:
    note(f"steerx: warning: {_one_line(message)}")


def explain(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename:
        return _one_line(f"{error.filename}: {error.strerror}")
    if isinstance(error, TransferError):
        return _one_line(TransferError(error.problem, "Pass --allow-transfer"))
    return _one_line(error if isinstance(error, _EXPECTED) else f"{type(error).__name__}: {error}")


def escape_unprintable() -> None:
    """A model can write characters that the terminal's encoding lacks."""
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors in ("strict", "surrogateescape"):
        sys.stdout.reconfigure(errors="backslashreplace")


def _one_line(message: object) -> str:
    return harmless(" ".join(str(message).split()))
