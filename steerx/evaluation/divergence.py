"""KL(steered || plain) of the next-token distributions along a text, before temperature, top-k and top-p.

Results are ``[N, T]``, with NaN past a text's end and wherever nothing was measured.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from steerx.candidates.session import driven
from steerx.controls import Call, Control, for_rows
from steerx.decoding.likelihood import logprobs
from steerx.evaluation.completion import Completion, Writer
from steerx.hf.structure import text_stack
from steerx.ops import select_candidates
from steerx.processors.guidance import TraceStep, ValueGuidance
from steerx.processors.gumbel import thinned
from steerx.text.prompts import Encoded, padded

_MAX_KEPT_LOGITS = 1 << 28  # 1 GiB
_SAMPLED = 6  # candidates a token in `rough_roll_out`


@dataclass(frozen=True, eq=False)
class Rollout:
    """Texts written under a control, and the KL that it would have along them at any strength."""

    completions: list[Completion]
    kl: Callable[[float], Tensor]
    trace: Sequence[TraceStep] = ()  # if one processor did all the steering


class KeptLogits:
    """A processor that keeps each step's logits, so that a vector's KL needs no steered forward."""

    def __init__(self) -> None:
        self.steps: list[Tensor] = []

    @staticmethod
    def suits(writer: Writer, call: Call, batch: Sequence[Encoded]) -> bool:
        size = len(batch) * writer.max_new_tokens * text_stack(writer.model).vocabulary
        # A processor written in Python would keep the step out of a CUDA graph.
        return not call.processors and not writer.generation.get("optimize") and size <= _MAX_KEPT_LOGITS

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        # Beams have no session, and after a penalty the scores are no longer the model's logits.
        session = driven.get()
        if session is not None and session.processors[0] is self:
            self.steps.append(scores.clone())
        return scores


def sole_guidance(call: Call) -> ValueGuidance | None:
    """The processor, if all that steers the call is one shift of candidates. Its trace then gives the KL."""
    only = call.processors[0] if len(call.processors) == 1 and not call.steerings else None
    return only if isinstance(only, ValueGuidance) else None


def tracing(call: Call, traces: Callable[[], list[TraceStep] | None] = lambda: None) -> Call:
    """The call with a new trace for each processor that can keep one. Their own lists are left alone."""
    twins = [
        each.with_trace(traces()) if isinstance(each, ValueGuidance) else each for each in call.processors
    ]
    return replace(call, processors=twins)


def roll_out(writer: Writer, control: Control, batch: Sequence[Encoded], index: int) -> Rollout:
    call, trace = writer.attach(control, batch), list[TraceStep]()
    if sole_guidance(call) is None:
        texts = writer.answer(tracing(call), batch, index)
        return Rollout(
            texts, lambda strength: reread(writer.model, texts, control.with_strength(strength))[1]
        )
    texts = writer.answer(tracing(call, lambda: trace), batch, index)

    def kl(strength: float) -> Tensor:
        guidance = sole_guidance(writer.attach(control.with_strength(strength), batch))
        assert guidance is not None
        return _shift_kl(trace, guidance, _written(texts))

    return Rollout(texts, kl, trace)


def rough_roll_out(writer: Writer, control: Control, batch: Sequence[Encoded], index: int) -> Rollout:
    """`roll_out`, in which a scorer of whole texts values only a weighted sample of the candidates."""
    guidance = sole_guidance(writer.attach(control, batch))
    if not (guidance and guidance.reads_text and guidance.is_pointwise and guidance.mask_non_candidates):
        return roll_out(writer, control, batch, index)
    width = min(limit or math.inf for limit in (guidance.top_k, guidance.max_candidates))
    if width <= _SAMPLED:
        return roll_out(writer, control, batch, index)
    generator = torch.Generator(text_stack(writer.model).device).manual_seed(writer.seed + index)

    def thin(input_ids: Tensor, scores: Tensor) -> Tensor:
        return thinned(scores, guidance.select(scores), _SAMPLED, generator)

    def halved(step: TraceStep) -> TraceStep:
        scores = step.scores.to(generator.device)
        return replace(
            step, scores=thinned(scores, select_candidates(scores), _SAMPLED // 2, generator).cpu()
        )

    processors = [*(writer.generation.get("logits_processor") or ()), thin]
    rollout = roll_out(
        replace(writer, generation={**writer.generation, "logits_processor": processors}),
        control,
        batch,
        index,
    )
    halves, written = [*map(halved, rollout.trace)], _written(rollout.completions)

    def kl(strength: float) -> Tensor:
        # The KL among m of K candidates falls short in proportion to 1/m - 1/K. Half as many show how far.
        at_strength = sole_guidance(writer.attach(control.with_strength(strength), batch))
        assert at_strength is not None
        found = rollout.kl(strength)
        return found + (1 - _SAMPLED / width) * (found - _shift_kl(halves, at_strength, written))

    return Rollout(rollout.completions, kl)


def spot_kl(model: Any, control: ValueGuidance, texts: Sequence[Completion], spots: Tensor) -> Tensor:
    """A processor's KL where ``spots [N, T]`` is True. No other token's candidates are scored."""
    prompts, mask, ids = _inputs(model, [text.prompt_ids for text in texts], texts)
    spots = spots[:, : ids.shape[1]] & _written(texts)

    def ban_other_rows(input_ids: Tensor, scores: Tensor) -> Tensor:
        return scores.where(
            spots[:, input_ids.shape[1] - prompts.shape[1], None].to(scores.device), -torch.inf
        )

    trace: list[TraceStep] = []
    logprobs(model, prompts, ids, [ban_other_rows, control.with_trace(trace)], attention_mask=mask)
    steps = {step.prefix_length - prompts.shape[1]: step for step in trace}  # one without spots leaves none
    kl = torch.full(spots.shape, torch.nan, dtype=torch.float64, device="cpu")
    for at, step in steps.items():
        kl[:, at] = _step_kl(step, control)
    return kl.where(spots, torch.nan)


@torch.no_grad()
def reread(
    model: Any,
    texts: Sequence[Completion],
    control: Control | None = None,
    plain_prompts: Sequence[Encoded] | None = None,
) -> tuple[Tensor, Tensor]:
    """Each token's surprisal under the plain model, and the KL that a control or an instruction causes.

    ``plain_prompts`` are the texts' prompts without their instruction.
    """
    count, own = len(texts), [text.prompt_ids for text in texts]
    plain = own if plain_prompts is None else [prompt.ids for prompt in plain_prompts]
    twice = control is not None or plain_prompts is not None  # the plain rows, then the steered ones
    prompts, mask, ids = _inputs(model, plain + own if twice else plain, [*texts] * (1 + twice))
    call, kl = Call(model, prompts, mask), torch.zeros(count, ids.shape[1], device="cpu")
    if control is not None:
        control.attach(call, torch.tensor([0.0] * count + [control.strength] * count, device="cpu"))

    def measure(input_ids: Tensor, scores: Tensor) -> Tensor:
        plain, steered = scores.split(count)
        if call.processors:  # a ban on tokens does not count
            plain = plain.masked_fill(steered == -torch.inf, -torch.inf)
        kl[:, input_ids.shape[1] - prompts.shape[1]] = _kl(
            steered.log_softmax(dim=-1), plain.log_softmax(dim=-1)
        )
        return scores

    processors = [*tracing(call).processors, measure] if twice else []
    with call.editing():
        return _where_written(
            texts, -logprobs(model, prompts, ids, processors, attention_mask=mask)[:count], kl
        )


@torch.no_grad()
def reread_against(
    model: Any, texts: Sequence[Completion], steered: Sequence[Tensor]
) -> tuple[Tensor, Tensor]:
    """`reread`, given the steered logits ``[N, V]`` that chose each token."""
    kls: list[Tensor] = []

    def measure(scores: Tensor) -> None:
        kls.append(_kl(steered[len(kls)].log_softmax(dim=-1), scores.log_softmax(dim=-1)))

    surprisal = -forced(model, texts, measure)
    return _where_written(texts, surprisal, torch.stack(kls, dim=1).cpu())


def forced(
    model: Any,
    texts: Sequence[Completion],
    watch: Callable[[Tensor], None],
    control: Control | None = None,
) -> Tensor:
    """Each token's log-probability. ``watch`` sees each step's logits ``[N, V]``."""
    prompts, mask, ids = _inputs(model, [text.prompt_ids for text in texts], texts)

    def watched(input_ids: Tensor, scores: Tensor) -> Tensor:
        watch(scores)
        return scores

    return logprobs(model, prompts, ids, [watched], control=control, attention_mask=mask)


def _where_written(texts: Sequence[Completion], surprisal: Tensor, kl: Tensor) -> tuple[Tensor, Tensor]:
    written = _written(texts)
    return surprisal.cpu().where(written, torch.nan), kl.nan_to_num(torch.inf).where(written, torch.nan)


def _kl(steered: Tensor, plain: Tensor) -> Tensor:
    return (
        (steered.exp() * (steered - plain)).masked_fill_(steered == -torch.inf, 0).sum(dim=-1).clamp_(min=0)
    )


def _shift_kl(trace: Sequence[TraceStep], guidance: ValueGuidance, written: Tensor) -> Tensor:
    kl = torch.stack([_step_kl(step, guidance) for step in trace], dim=1)
    kl = kl[:, : written.shape[1]]  # generate may notice the end a step late
    if kl.shape != written.shape or trace[-1].prefix_length - trace[0].prefix_length != len(trace) - 1:
        raise ValueError("KL needs one call of the processor for each token: leave out beams and assistants")
    return kl.where(written, torch.nan)


def _step_kl(step: TraceStep, guidance: ValueGuidance) -> Tensor:
    """All other tokens count as one. If they are banned, they are in the plain distribution too."""
    scores, before = step.scores.double(), step.before.double()
    rest = (1 - before.sum(dim=1, keepdim=True)).clamp(min=0) * (not guidance.mask_non_candidates)
    plain = torch.cat([scores, scores[:, :1] + (rest / before[:, :1]).log()], dim=1)
    betas = for_rows(torch.as_tensor(guidance.beta, device="cpu"), scores)[:, None]
    steered = plain + betas * pad(step.normalized.double(), (0, 1))
    return _kl(steered.log_softmax(dim=1), plain.log_softmax(dim=1))


def _written(texts: Sequence[Completion]) -> Tensor:
    return padded([text.ids for text in texts], "right", torch.device("cpu"))[1].bool()


def _inputs(model: Any, prompts: Sequence[Sequence[int]], texts: Sequence[Completion]) -> tuple[Tensor, ...]:
    device = text_stack(model).device
    return *padded(prompts, "left", device), padded([text.ids for text in texts], "right", device)[0]
