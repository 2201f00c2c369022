"""A scorer trained on prefixes, as FUDGE and RAD were defined with."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from steerx._support.arguments import check_tokenizer
from steerx.hf.structure import text_stack
from steerx.probe import Probe
from steerx.scorers.classifiers import CausalHead
from steerx.scorers.text_model import TextModel


class PrefixScorer(TextModel):
    """The calibrated probability that a text will turn out positive, from a probe on a small causal model.

    A control's file keeps the probe, and the model by name.
    """

    def __init__(self, model: Any, tokenizer: Any, probe: Probe, *, allow_transfer: bool = False) -> None:
        if not isinstance(probe, Probe):
            raise TypeError(f"probe must be a steerx.Probe, got {type(probe).__name__}")
        check_tokenizer(tokenizer)
        probe.check_model(model, allow_transfer)
        probe.log_odds(torch.zeros(1))  # refuses a probe that is not calibrated
        self.probe = probe

        def log_odds(states: Tensor) -> Tensor:
            return probe.log_odds(probe.margins(states))[..., None]

        stack = text_stack(model)
        super().__init__(
            stack.model, tokenizer, CausalHead(stack, probe.site, log_odds, (*tokenizer.all_special_ids,))
        )

    @classmethod
    def fit(
        cls, model: Any, tokenizer: Any, positives: Iterable[str], negatives: Iterable[str], **options: Any
    ) -> PrefixScorer:
        """Learn from every prefix of the labelled texts. ``options`` are those of `Probe.fit`."""
        return cls(model, tokenizer, Probe.fit(model, tokenizer, positives, negatives, **options))

    def __call__(self, texts: Sequence[str]) -> Tensor:
        return self.read_texts(texts)[:, 0].sigmoid()

    def read_ids(self, texts: Sequence[Sequence[int]]) -> Tensor:
        # As in the fit: position 0 is an attention sink, whose state the probe has never seen.
        return super().read_ids([[self._lead, *ids] if len(ids) == 1 else ids for ids in texts])
