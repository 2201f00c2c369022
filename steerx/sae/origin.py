"""Whether an SAE was made for a model, when all that its checkpoint records is a name."""

from __future__ import annotations

from typing import Any

from steerx.hf.identity import check_model, identify_named
from steerx.hf.structure import Site


def check(model: Any, name: str | None, width: int, site: Site, allow_transfer: bool) -> None:
    made_for = identify_named(name, width) if name else None
    check_model(model, made_for, what="SAE", width=width, sites=[site], allow_transfer=allow_transfer)
