"""Examples from the model itself: its answers to the same prompts under two instructions."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from steerx.evaluation.completion import complete
from steerx.text.prompts import listed_prompts


@dataclass(frozen=True)
class Pairs:
    """Three lists of one length, as `Probe.fit` and `SteeringVector.fit` take them."""

    prompts: list[str] = field(default_factory=list)
    positives: list[str] = field(default_factory=list)
    negatives: list[str] = field(default_factory=list)
    rejected: list[tuple[str, str, str]] = field(default_factory=list, repr=False)  # prompt and both answers

    def __len__(self) -> int:
        return len(self.prompts)


def elicit(
    model: Any,
    tokenizer: Any,
    prompts: Iterable[str],
    positive_instruction: str,
    negative_instruction: str,
    label: Callable[[str], bool | None],
    **options: Any,
) -> Pairs:
    """Answer each prompt under both instructions, and keep the pairs whose labels differ.

    Such pairs differ in little but the attribute, and the instructions are not in them. Fit on
    ``pairs.positives`` and ``pairs.negatives`` with ``prompts=pairs.prompts``, and with
    ``prompt_format="chat_completion"`` for a chat model.

    Args:
        label: from an answer to True (positive), False (negative) or None (neither). It decides the
            class, whichever instruction the answer followed.
        options: those of `complete`, but ``seed`` is 0 unless given.
    """
    if not callable(label):
        raise TypeError(f"label must be a function from a text to True, False or None, got {label!r}")
    prompts, pairs = [*listed_prompts(prompts)], Pairs()  # type: ignore[list-item]
    runs = [
        complete(model, tokenizer, prompts, instruction=instruction, **{"seed": 0, **options})
        for instruction in (positive_instruction, negative_instruction)
    ]
    for prompt, first, second in zip(prompts, *runs, strict=True):
        by_label = {_label_of(label, answer.text): answer.text for answer in (first, second)}
        if by_label.keys() == {True, False}:
            pairs.prompts.append(prompt)
            pairs.positives.append(by_label[True])
            pairs.negatives.append(by_label[False])
        else:
            pairs.rejected.append((prompt, first.text, second.text))
    if not pairs:
        warnings.warn("no pair of answers got opposite labels; read them in .rejected", stacklevel=2)
    return pairs


def _label_of(label: Callable[[str], bool | None], text: str) -> bool | None:
    found = label(text) if text.strip() else None
    if not isinstance(found, bool | np.bool_ | None):
        raise TypeError(f"label must return True, False or None, got {found!r:.80}")
    return None if found is None else bool(found)
