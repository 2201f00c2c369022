"""The instructed model's answers, with the distribution that a vector should give at each token."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import LogitsProcessorList

from steerx.fitting.opening import generate_after_opening
from steerx.hf.structure import text_stack

GAMMA = 0.5  # at 1, answers keep the manner and lose the matter
_KEPT_TOKENS = 24  # of each model, at each place in an answer
_PLAUSIBLE = 0.02  # of the instructed model's highest probability
_TEMPERATURE = 0.5  # of the answers; the targets are not sharpened


@dataclass(frozen=True, eq=False)
class Lesson:
    """One answer of T tokens. Its tensors are ``[T, K]``, on the CPU."""

    prompt: tuple[int, ...]  # without the instruction
    answer: tuple[int, ...]  # with the EOS, if one ended it
    tokens: Tensor  # the instructed model's likeliest, highest first
    instructed: Tensor  # their log-probabilities
    plain: Tensor  # theirs without the instruction
    rivals: Tensor  # the plain model's likeliest tokens

    @property
    def weights(self) -> Tensor:
        """``[T]``. The first tokens decide how the rest go on."""
        return torch.arange(1, len(self.answer) + 1, device="cpu").rsqrt()

    @property
    def _chosen(self) -> Tensor:
        return self.tokens == torch.tensor(self.answer, device="cpu")[:, None]

    @property
    def wanted(self) -> Tensor:
        """The probabilities to learn: half the `target`, and half the answer's own tokens.

        The target alone would still teach the refusals and mistakes for which other answers were dropped.
        """
        return (target(self.instructed, self.plain).exp() + self._chosen) / 2

    @property
    def evidence(self) -> float:
        """How much likelier the instruction makes the answer, in nats a token."""
        return self._mean((self.instructed - self.plain)[self._chosen])

    @property
    def effect(self) -> float:
        """The KL a token of the instructed model from the plain one, over the kept tokens."""
        return self._mean((self.instructed.softmax(dim=-1) * (self.instructed - self.plain)).sum(dim=-1))

    def _mean(self, values: Tensor) -> float:
        return float((values * self.weights).sum() / self.weights.sum())


def target(instructed: Tensor, plain: Tensor) -> Tensor:
    """``log p_i + gamma * (log p_i - log p_0)``, renormalised among ``p_i``'s plausible tokens."""
    unlikely = instructed < instructed[..., :1] + math.log(_PLAUSIBLE)
    return (instructed + GAMMA * (instructed - plain)).masked_fill(unlikely, -math.inf).log_softmax(dim=-1)


def teach(
    model: Any,
    instructed: Sequence[Sequence[int]],
    plain: Sequence[Sequence[int]],
    max_new_tokens: int,
    generator: torch.Generator,
) -> list[Lesson]:
    """Answer a batch of prompts from the `target` itself, which obeys more often than the instructed model.

    Both forms of each prompt are rows of one batch, so no logits are computed twice.
    """
    guide, ends = _Guide(generator), _ends(text_stack(model).model)
    generate_after_opening(
        model,
        [*instructed, *plain],
        logits_processor=LogitsProcessorList([guide]),
        max_new_tokens=max_new_tokens,
        pad_token_id=next(iter(ends), 0),
        **_RAW,
    )
    answers, *tables = (torch.stack(column, dim=1) for column in zip(*guide.steps, strict=True))
    lessons = []
    for row, answer in enumerate(answers.tolist()):
        length = next((at + 1 for at, token in enumerate(answer) if token in ends), len(answer))
        lessons.append(Lesson(tuple(plain[row]), tuple(answer[:length]), *(t[row, :length] for t in tables)))
    return lessons


def _ends(model: Any) -> list[int]:
    ends = model.generation_config.eos_token_id
    return [] if ends is None else torch.as_tensor(ends).flatten().tolist()


# In place of the model's own settings, so that the guide sees its logits and has the last word.
_RAW: dict[str, Any] = {
    "do_sample": False,
    "num_beams": 1,
    "num_return_sequences": 1,
    "repetition_penalty": 1.0,
    "no_repeat_ngram_size": 0,
    "max_length": None,
    "cache_implementation": None,
    "use_cache": True,
}


class _Guide:
    """A logits processor for instructed rows followed by their plain twins. Twins get the same token."""

    def __init__(self, generator: torch.Generator) -> None:
        self._generator = generator
        self.steps: list[tuple[Tensor, ...]] = []  # the chosen tokens, then a `Lesson`'s tensors

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        own, others = scores.log_softmax(dim=-1).chunk(2)
        count = min(_KEPT_TOKENS, scores.shape[1])
        instructed, tokens = own.topk(count)
        tables = tokens, instructed, others.gather(1, tokens).clamp(min=-1e4), others.topk(count).indices
        tokens, instructed, plain, rivals = (table.cpu() for table in tables)
        if instructed.isnan().any() or plain.isnan().any():
            raise ValueError("model: its logits hold NaN; if it is in float16, load it in bfloat16")
        chances = (target(instructed, plain) / _TEMPERATURE).softmax(dim=-1)
        chosen = tokens.gather(1, chances.multinomial(1, generator=self._generator))
        self.steps.append((chosen[:, 0], tokens, instructed, plain, rivals))
        return torch.full_like(scores, -math.inf).scatter_(1, chosen.repeat(2, 1).to(scores.device), 0)
