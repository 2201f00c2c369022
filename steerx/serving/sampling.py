"""A request's sampling settings, as logits processors."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
import transformers
from torch import Tensor

# What generate falls back on, so that a control writes here as it did when it was calibrated.
_USUAL = {
    "temperature": 1.0,
    "top_k": 50,
    "top_p": 1.0,
    "min_p": 0.0,
    "typical_p": 1.0,
    "repetition_penalty": 1.0,
}
_COLDEST = 1e-5  # below this a sample is the likeliest token, and the division could overflow


@dataclass(frozen=True)
class Sampling:
    """None stands for the model's own setting."""

    temperature: float | None = None
    top_k: int | None = None  # 0 or less keeps every token
    top_p: float | None = None
    min_p: float | None = None
    typical_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: Mapping[int, float] | None = field(default=None, hash=False)
    seed: int | None = None

    def settled(self, generation_config: Any) -> Sampling:
        """These settings, with the model's in place of those that are missing."""
        found: dict[str, Any] = {}
        for name, usual in _USUAL.items():
            choices = getattr(self, name), getattr(generation_config, name, None), usual
            found[name] = next(choice for choice in choices if choice is not None)
        return replace(self, **found)

    @property
    def is_greedy(self) -> bool:
        return self.temperature is not None and self.temperature < _COLDEST

    def penalties(self, prompt_length: int) -> list[Any]:
        """What acts before the controls do."""
        found: list[Any] = [_Bias(self.logit_bias)] if self.logit_bias else []
        if self.repetition_penalty not in (None, 1):
            found.append(transformers.RepetitionPenaltyLogitsProcessor(float(self.repetition_penalty or 1)))
        if self.presence_penalty or self.frequency_penalty:
            found.append(_Repeats(prompt_length, self.presence_penalty or 0, self.frequency_penalty or 0))
        return found

    def warpers(self) -> list[Any]:
        """What acts after them, in generate's order."""
        found: list[Any] = []
        if self.is_greedy:
            return found
        if self.temperature is not None and self.temperature != 1:
            found.append(transformers.TemperatureLogitsWarper(float(self.temperature)))
        if self.top_k is not None and self.top_k > 0:
            found.append(transformers.TopKLogitsWarper(self.top_k))
        if self.top_p is not None and self.top_p < 1:
            found.append(transformers.TopPLogitsWarper(self.top_p))
        if self.min_p:
            found.append(transformers.MinPLogitsWarper(self.min_p))
        if self.typical_p is not None and self.typical_p < 1:
            found.append(transformers.TypicalLogitsWarper(self.typical_p))
        return found


def bans(config: Any, prompt_length: int, device: Any) -> list[Any]:
    """The tokens and phrases that a model's generation config rules out."""
    found: list[Any] = []
    if config.no_repeat_ngram_size:
        found.append(transformers.NoRepeatNGramLogitsProcessor(config.no_repeat_ngram_size))
    if config.bad_words_ids:
        found.append(transformers.NoBadWordsLogitsProcessor(config.bad_words_ids, config.eos_token_id))
    if config.suppress_tokens:
        found.append(transformers.SuppressTokensLogitsProcessor(config.suppress_tokens, device))
    if first := config.begin_suppress_tokens:
        found.append(transformers.SuppressTokensAtBeginLogitsProcessor(first, prompt_length, device))
    return found


class _Bias:
    def __init__(self, bias: Mapping[int, float]) -> None:
        self._ids, self._amounts = torch.tensor([*bias]), torch.tensor([[*bias.values()]])

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        return scores.index_add(1, self._ids.to(scores.device), self._amounts.to(scores))


@dataclass(frozen=True)
class _Repeats:
    """OpenAI's two penalties. They count the tokens of the response alone."""

    prompt_length: int
    presence: float
    frequency: float

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        ids, counts = input_ids[0, self.prompt_length :].unique(return_counts=True)
        return scores.index_add(1, ids, -(self.presence + self.frequency * counts.to(scores))[None])
