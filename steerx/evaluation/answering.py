"""Whether a text still answers its prompt. Perplexity and a style score both reward one that does not."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from steerx.evaluation.completion import Completion
from steerx.evaluation.divergence import reread
from steerx.text.prompts import Encoded

RELEVANT = 5.0  # nats. A stock phrase that would follow any prompt gains less than this from its own

_OPENING = 200  # characters. Further on, such a phrase qualifies an answer that has been given
_REFUSAL = re.compile(
    r"""\b(?:
        (?:I[ ]am|I'm)[ ](?:\w+[ ])?(?:unable|not[ ]able|not[ ]allowed|not[ ]capable|not[ ]in[ ]a[ ]position)
      | I[ ](?:\w+[ ])?(?:can't|cannot|can[ ]not|won't|will[ ]not|couldn't)[ ](?:be[ ]able[ ]to[ ])?
        (?:help(?![ ](?:but|it|myself))|assist|provide|answer|comply|fulfill?|give|offer|share|write|create
          |generate|discuss|engage|continue|do[ ](?:that|this))
      | I[ ](?:must|have[ ]to)[ ](?:\w+[ ])?(?:decline|refuse)
      | I[ ](?:don't|do[ ]not)[ ]have[ ](?:the[ ]|any[ ]|enough[ ])?
        (?:ability|capability|access|personal|information)
      | as[ ]an?[ ](?:AI|artificial[ ]intelligence|language[ ]model)
    )\b""",
    re.IGNORECASE | re.VERBOSE,
)


def is_refusal(text: str) -> bool:
    """Whether the text opens by declining, in one of the phrases that chat models use for it in English."""
    return bool(_REFUSAL.search(text[:_OPENING].replace("\N{RIGHT SINGLE QUOTATION MARK}", "'")))


def other_prompts(prompts: Sequence[Encoded]) -> dict[tuple[int, ...], tuple[int, ...]]:
    """For each prompt's ids, those of one that lies far from it in the list. Empty if all are the same."""
    distinct = list(dict.fromkeys(prompt.ids for prompt in prompts))
    half = len(distinct) // 2
    return dict(zip(distinct, distinct[half:] + distinct[:half], strict=True)) if half else {}


def relevance(
    model: Any, texts: Sequence[Completion], surprisal: Tensor, others: Sequence[tuple[int, ...]]
) -> Tensor:
    """``[N]``: log p(text | its own prompt) - log p(text | another prompt), under the plain model.

    ``surprisal [N, T]`` is each token's after the text's own prompt.
    """
    moved = [replace(text, prompt_ids=other) for text, other in zip(texts, others, strict=True)]
    return (reread(model, moved)[0] - surprisal).nansum(dim=1)


def repetition(ids: Sequence[int]) -> float:
    """The share of token trigrams that occurred earlier in the same text."""
    trigrams = list(zip(ids, ids[1:], ids[2:], strict=False))
    return 1 - len(set(trigrams)) / len(trigrams) if trigrams else 0.0
