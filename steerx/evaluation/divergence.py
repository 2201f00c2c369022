"""KL(steered || plain) of the next-token distributions along a text, before temperature, top-k and top-p.

Results are ``[N, T]``, with NaN past a text's end and wherever nothing was measured.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from steerx.control import Control, with_trace
from steerx.evaluation.completion import Completion, Writer
from steerx.evaluation.prompts import Encoded, padded
from steerx.guidance import TraceStep, ValueGuidance
from steerx.hf.structure import text_stack
from steerx.hf.teacher import forced_logits
from steerx.likelihood import logprobs
from steerx.vectors import SteeringVector


@dataclass(frozen=True, eq=False)
class Rollout:
    """Texts written under a control, and the KL that it would have along them at any strength."""

    completions: list[Completion]
    kl: Callable[[float], Tensor]


def roll_out(writer: Writer, control: Control, batch: Sequence[Encoded], index: int) -> Rollout:
    if isinstance(control, SteeringVector):
        texts = writer.write(control, batch, index)
        return Rollout(
            texts, lambda strength: reread(writer.model, texts, control.with_strength(strength))[1]
        )
    trace: list[TraceStep] = []
    texts = writer.write(with_trace(control, trace), batch, index)
    return Rollout(texts, partial(_shift_kl, trace, control.mask_non_candidates, _written(texts)))


def spot_kl(model: Any, control: ValueGuidance, texts: Sequence[Completion], spots: Tensor) -> Tensor:
    """A processor's KL where ``spots [N, T]`` is True. No other token's candidates are scored."""
    prompts, mask, ids = _inputs(model, [text.prompt_ids for text in texts], texts)
    spots = spots[:, : ids.shape[1]] & _written(texts)

    def ban_other_rows(input_ids: Tensor, scores: Tensor) -> Tensor:
        return scores.where(
            spots[:, input_ids.shape[1] - prompts.shape[1], None].to(scores.device), -torch.inf
        )

    trace: list[TraceStep] = []
    logprobs(model, prompts, ids, [ban_other_rows, with_trace(control, trace)], attention_mask=mask)
    steps = {step.prefix_length - prompts.shape[1]: step for step in trace}  # one without spots leaves none
    kl = torch.full(spots.shape, torch.nan, dtype=torch.float64)
    for at, step in steps.items():
        kl[:, at] = _step_kl(step, control.mask_non_candidates, float(control.beta))
    return kl.where(spots, torch.nan)


@torch.no_grad()
def reread(
    model: Any,
    texts: Sequence[Completion],
    vector: SteeringVector | None = None,
    plain_prompts: Sequence[Encoded] | None = None,
) -> tuple[Tensor, Tensor]:
    """Each token's surprisal under the plain model, and the KL that a vector or an instruction causes.

    ``plain_prompts`` are the texts' prompts without their instruction.
    """
    count, own = len(texts), [text.prompt_ids for text in texts]
    plain = own if plain_prompts is None else [prompt.ids for prompt in plain_prompts]
    twice = vector is not None or plain_prompts is not None  # the plain rows, then the steered ones
    prompts, mask, ids = _inputs(model, plain + own if twice else plain, [*texts] * (1 + twice))
    whole, mask = torch.cat([prompts, ids], dim=1)[:, :-1], pad(mask, (0, ids.shape[1] - 1), value=1)
    surprisal, kl = torch.zeros(2, count, ids.shape[1])
    strengths = [0.0] * count + [vector.strength if vector else 0.0] * count
    with vector.apply(model, strengths, this_thread=True) if vector else nullcontext():
        for step, logits in enumerate(forced_logits(text_stack(model), whole, mask, ids.shape[1])):
            log_probabilities = logits.float().log_softmax(dim=-1)
            tokens = ids[:count, step, None].to(logits.device)
            surprisal[:, step] = -log_probabilities[:count].gather(1, tokens)[:, 0]
            if twice:
                kl[:, step] = _kl(log_probabilities[count:], log_probabilities[:count])
    written = _written(texts)
    return surprisal.where(written, torch.nan), kl.nan_to_num(torch.inf).where(written, torch.nan)


def _kl(steered: Tensor, plain: Tensor) -> Tensor:
    return (
        (steered.exp() * (steered - plain)).masked_fill_(steered == -torch.inf, 0).sum(dim=-1).clamp_(min=0)
    )


def _shift_kl(trace: Sequence[TraceStep], masked: bool, written: Tensor, beta: float) -> Tensor:
    kl = torch.stack([_step_kl(step, masked, beta) for step in trace], dim=1)
    kl = kl[:, : written.shape[1]]  # generate may notice the end a step late
    if kl.shape != written.shape or trace[-1].prefix_length - trace[0].prefix_length != len(trace) - 1:
        raise ValueError("KL needs one call of the processor for each token: leave out beams and assistants")
    return kl.where(written, torch.nan)


def _step_kl(step: TraceStep, masked: bool, beta: float) -> Tensor:
    """All other tokens count as one. If they are banned, they are in the plain distribution too."""
    scores, before = step.scores.double(), step.before.double()
    rest = (1 - before.sum(dim=1, keepdim=True)).clamp(min=0) * (not masked)
    plain = torch.cat([scores, scores[:, :1] + (rest / before[:, :1]).log()], dim=1)
    steered = plain + beta * pad(step.normalized.double(), (0, 1))
    return _kl(steered.log_softmax(dim=1), plain.log_softmax(dim=1))


def _written(texts: Sequence[Completion]) -> Tensor:
    return padded([text.ids for text in texts], "right", torch.device("cpu"))[1].bool()


def _inputs(model: Any, prompts: Sequence[Sequence[int]], texts: Sequence[Completion]) -> tuple[Tensor, ...]:
    device = text_stack(model).device
    return *padded(prompts, "left", device), padded([text.ids for text in texts], "right", device)[0]
