"""The published methods, each a preset of `ValueGuidance`."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from steerx.guidance import ValueGuidance
from steerx.ops import DEFAULT, Default
from steerx.probe import Probe
from steerx.values import MarginValue


class SASA(ValueGuidance):
    """Self-disciplined autoregressive sampling (Ko et al., arXiv 2410.03818).

    Shifts each candidate by ``beta`` times its normalised margin: the probe's reading of the state that
    ``model`` would have after that token. Other tokens keep their scores.

    Args:
        normalize: by default the probe's own rule. The paper's is "softmax".
        chunk_size, allow_transfer: see `MarginValue`.
        settings: any other argument of `ValueGuidance`.
    """

    def __init__(
        self,
        model: Any,
        probe: Probe,
        beta: float | Tensor = 10.0,
        top_k: int | Default | None = DEFAULT,
        *,
        normalize: str | None = None,
        mask_non_candidates: bool = False,
        chunk_size: int | None = None,
        allow_transfer: bool = False,
        **settings: Any,
    ) -> None:
        value = MarginValue(model, probe, chunk_size=chunk_size, allow_transfer=allow_transfer)
        normalize = probe.normalize if normalize is None else normalize
        super().__init__(
            value, beta, top_k, normalize=normalize, mask_non_candidates=mask_non_candidates, **settings
        )
