"""The largest inputs that are accepted. Past these, a job would exhaust memory slowly instead of failing."""

from __future__ import annotations

from steerx.arguments import check_count

MAX_CHARACTERS = 4_000_000  # about a million tokens; tokenising takes some 100 bytes a character
MAX_BATCH_SIZE = 8192
MAX_PROBE_WIDTH = 32_768  # a covariance of this width takes 8.6 GB, and a fit holds several


def check_length(name: str, text: str) -> None:
    if len(text) > MAX_CHARACTERS:
        raise ValueError(f"{name} has {len(text):,} characters, and the limit is {MAX_CHARACTERS:,}")


def check_batch_size(batch_size: int) -> None:
    check_count("batch_size", batch_size, 1)
    if batch_size > MAX_BATCH_SIZE:
        raise ValueError(f"batch_size must be at most {MAX_BATCH_SIZE}, got {batch_size}")
