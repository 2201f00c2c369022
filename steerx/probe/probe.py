"""The probe itself."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from steerx.hf.identity import ModelIdentity, check_model
from steerx.hf.structure import Site


@dataclass(frozen=True, eq=False)
class Probe:
    """A linear read-out of the state ``h`` at ``site``: ``margin = weight . h + bias``."""

    weight: Tensor = field(repr=False)  # float32 [H]
    bias: float
    site: Site
    normalize: str = "softmax"  # the rule that SASA applies to this probe's margins by default
    identity: ModelIdentity | None = None

    def check_model(self, model: Any, allow_transfer: bool = False) -> None:
        """Raise ValueError if the probe was made for another model."""
        check_model(
            model,
            self.identity,
            what="probe",
            width=len(self.weight),
            sites=[self.site],
            allow_transfer=allow_transfer,
        )
