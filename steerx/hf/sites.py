"""Names for places in a model's residual stream."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, get_args

SiteKind = Literal["block_input", "block_output", "final_norm"]


@dataclass(frozen=True)
class Site:
    """A place in the residual stream. Blocks count from zero; ``final_norm`` is that norm's output."""

    kind: SiteKind
    block: int | None = None

    def __post_init__(self) -> None:
        if self.kind not in get_args(SiteKind):
            raise ValueError(f"site kind must be one of {get_args(SiteKind)}, got {self.kind!r}")
        if self.kind == "final_norm":
            if self.block is not None:
                raise ValueError("the site final_norm takes no block")
        elif type(self.block) is not int or self.block < 0:
            raise ValueError(f"the site {self.kind} needs a block from 0 up, got {self.block!r}")
