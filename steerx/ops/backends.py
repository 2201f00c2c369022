"""Which back ends were built, and which are in use."""

from typing import Any


def build_info() -> dict[str, Any]:
    """The back ends that were built, and the one that each device uses."""
    return {"built": ["pytorch"], "in_use": {"cpu": "pytorch"}}
