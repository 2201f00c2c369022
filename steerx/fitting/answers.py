"""Reading given answers after their prompts, in one forward that computes no logits for a prompt."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from steerx.fitting.opening import read_opening
from steerx.hf.intercept import Handler
from steerx.hf.states import hidden
from steerx.hf.structure import Site, TextStack, evaluating, text_stack
from steerx.text.prompts import padded

Ids = Sequence[Sequence[int]]

_TEXTS_A_FORWARD = 16  # their logits are held at once


def answer_logits(
    stack: TextStack,
    prompts: Ids,
    answers: Ids,
    project: Callable[[Handler, Tensor], Tensor] = lambda head, states: head(states),
    blocks: Sequence[int] = (),
) -> tuple[Tensor, list[Tensor]]:
    """The logits ``[N, V]`` that choose each token of each answer, and the same places' states at ``blocks``.

    ``project(head, states)`` may compute fewer logits than the model's own head.
    """
    shared, cache = read_opening(stack, prompts)
    # With the padding at the end, a causal model needs no mask.
    texts = [(*prompt[shared:], *answer[:-1]) for prompt, answer in zip(prompts, answers, strict=True)]
    input_ids, _ = padded(texts, "right", stack.device)
    rows = [row for row, answer in enumerate(answers) for _ in answer]
    columns = [
        column
        for text, answer in zip(texts, answers, strict=True)
        for column in range(len(text) - len(answer), len(text))
    ]
    seen: dict[int, Tensor] = {}

    def head(proceed: Handler, states: Tensor) -> Tensor:
        return project(proceed, states[rows, columns][None])

    def watch(block: int, proceed: Handler, /, *args: Any, **kwargs: Any) -> Any:
        output = proceed(*args, **kwargs)
        seen[block] = hidden(output)[rows, columns]
        return output

    assert stack.head is not None
    watched = [(stack.module_at(Site("block_output", block)), partial(watch, block)) for block in blocks]
    with stack.running([(stack.head, head), *watched]):
        output = stack.model(input_ids=input_ids, use_cache=bool(cache), return_dict=True, **cache)
    return output.logits[0], [seen[block] for block in blocks]


@torch.no_grad()
def read_answers(
    model: Any, prompts: Ids, answers: Ids, blocks: Sequence[int] = ()
) -> tuple[list[Tensor], Tensor]:
    """Each answer's surprisals ``[T]``, and its mean states before its end: ``[answers, blocks, H]``."""
    stack, surprisals = text_stack(model), list[Tensor]()
    means = torch.zeros(len(answers), len(blocks), stack.width, device="cpu")
    for at in range(0, len(answers), _TEXTS_A_FORWARD):
        part = slice(at, at + _TEXTS_A_FORWARD)
        with evaluating(model):
            logits, states = answer_logits(stack, prompts[part], answers[part], blocks=blocks)
        lengths = [len(answer) for answer in answers[part]]
        for own, answer in zip(logits.split(lengths), answers[part], strict=True):
            ids = torch.tensor(answer, device=own.device)
            surprisals.append(cross_entropy(own.float(), ids, reduction="none").cpu())
        for place, each in enumerate(states):  # an answer's first place is the prompt's last token
            means[part, place] = torch.stack(
                [own[1:].float().mean(dim=0) for own in each.split(lengths)]
            ).cpu()
    return surprisals, means
