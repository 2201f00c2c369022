"""From a scorer's raw outputs to one label's reward, probability or log-probability."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Literal

import torch
from torch import Tensor

# "logits" compete in a softmax; each "logit" stands alone; a "score" is taken as it is.
Returns = Literal["logits", "logit", "probability", "log_probability", "score"]

# The log-odds of a probability of 1. Finite, so that if no candidate has a chance, the model's scores decide.
_CERTAIN = 100.0


@dataclass(frozen=True)
class Readout:
    """Reads column ``column`` of outputs ``[..., C]``."""

    column: int
    returns: Returns
    assumed: bool = False  # nobody said what the outputs are

    def reward(self, outputs: Tensor) -> Tensor:
        return outputs[..., self.column].float()

    def probability(self, outputs: Tensor) -> Tensor:
        if self.returns != "score":
            return self.log_odds(outputs).sigmoid()
        own = self.reward(outputs)
        self._refuse((own < 0) | (own > 1), "scores outside [0, 1], where a probability is wanted")
        return own

    def log_probability(self, outputs: Tensor, invert: bool = False) -> Tensor:
        """``log p``, or ``log(1 - p)``."""
        if self.returns == "score" and not invert:
            own = self.reward(outputs)
            self._refuse(own > 0, "positive scores, where a log-probability is wanted")
            return own.nan_to_num(torch.nan, torch.inf, -_CERTAIN)
        log_odds = self.log_odds(outputs)
        return torch.nn.functional.logsigmoid(-log_odds if invert else log_odds)

    def _refuse(self, odd: Tensor, what: str) -> None:
        if self.assumed and odd.any():
            advice = "pass returns='probability' or 'logit' to convert them, or 'score' to keep them"
            raise ValueError(f"the scorer function gives {what}; {advice}")

    def log_odds(self, outputs: Tensor) -> Tensor:
        """Exact also where the probability rounds to 1."""
        own = self.reward(outputs)
        if self.returns == "logit":
            return own
        if self.returns == "logits":
            others = outputs.to(torch.float32, copy=True)
            others[..., self.column] = -torch.inf
            return own - others.logsumexp(dim=-1)
        if self.returns == "probability":
            _check_range(own, (own < 0) | (own > 1), "a probability")
            return own.logit().clamp(-_CERTAIN, _CERTAIN)
        _check_range(own, own > 0, "a log-probability")
        return (own - torch.log(-own.expm1())).clamp(-_CERTAIN, _CERTAIN)


def _check_range(values: Tensor, wrong: Tensor, expected: str) -> None:
    if wrong.any():
        raise ValueError(
            f"the scorer gave {values[wrong][0]:g}, which is not {expected}; say what it gives with returns="
        )


def label_column(label: str | int | None, labels: Sequence[str]) -> int:
    """The column of a label given by name, in any case, or by index. It may be left out of one choice."""
    choices = ", ".join(f"{name!r} ({index})" for index, name in enumerate(labels))
    if label is None:
        if len(labels) > 1:
            raise ValueError(f"label is needed: the scorer has {choices}")
        return 0
    if isinstance(label, str):
        columns = [index for index, name in enumerate(labels) if name == label] or [
            index for index, name in enumerate(labels) if name.casefold() == label.casefold()
        ]
    elif isinstance(label, Integral) and not isinstance(label, bool):
        columns = [int(label)] if 0 <= label < len(labels) else []
    else:
        raise TypeError(f"label must be a name or an index, got {label!r}")
    if len(columns) != 1:
        raise ValueError(
            f"label {label!r} is {'ambiguous' if columns else 'unknown'}: the scorer has {choices}"
        )
    return columns[0]
