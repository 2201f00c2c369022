"""How much each token of a text was steered, from a trace or by reading the text again."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import dropwhile
from typing import Any, overload

import torch
from torch import Tensor
from transformers import RepetitionPenaltyLogitsProcessor

from steerx._support.arguments import check_count, check_tokenizer
from steerx.controls import Controls, attached
from steerx.decoding.likelihood import logprobs
from steerx.evaluation import Completion
from steerx.evaluation.divergence import tracing
from steerx.hf.structure import text_stack
from steerx.probe import Probe
from steerx.processors.guidance import TraceStep, ValueGuidance
from steerx.reports.steered import SteeredText, SteeredToken
from steerx.reports.watched import WatchedText, watched
from steerx.text import Prompt, token_texts, tokens_of

_LEAST_BEST = -20  # no likeliest token has a lower log-probability. GPT-2's logits lie far below


@overload
def explain(model: Any, tokenizer: Any, control: Probe, completion: Completion | Prompt) -> WatchedText: ...


@overload
def explain(
    model: Any,
    tokenizer: Any,
    control: Controls,
    completion: Completion,
    *,
    repetition_penalty: float | None = None,
) -> SteeredText: ...


def explain(
    model: Any,
    tokenizer: Any,
    control: Controls | Probe,
    completion: Completion | Prompt,
    *,
    repetition_penalty: float | None = None,
) -> SteeredText | WatchedText:
    """Each token of ``completion``, with its probability under the plain and the steered model.

    The text is read twice and nothing is sampled, so it need not have been written under ``control``.
    Temperature and sampling's own cut-offs are in neither probability.

    For a `Probe`, it gives what `Probe.watch` reads after each token of a completion, text or conversation.

    Args:
        repetition_penalty: the one that the text was written with, by default the model's own. It is in both
            probabilities, since it decides which tokens are candidates.
    """
    check_tokenizer(tokenizer)
    if isinstance(control, Probe):
        return watched(model, tokenizer, control, completion)
    if not isinstance(completion, Completion):
        raise TypeError(f"completion must come from steerx.complete, got {type(completion).__name__}")
    prompt, ids = (torch.tensor([part], dtype=torch.long) for part in (completion.prompt_ids, completion.ids))
    mask = torch.ones_like(prompt)
    penalty = model.generation_config.repetition_penalty if repetition_penalty is None else repetition_penalty
    earlier = [] if penalty in (None, 1) else [RepetitionPenaltyLogitsProcessor(float(penalty))]
    device = text_stack(model).device
    call = tracing(attached(control, model, prompt.to(device), mask.to(device)), list)
    traces: list[Any] = [each.trace for each in call.processors if isinstance(each, ValueGuidance)]
    with call.editing():
        after = (
            logprobs(model, prompt, ids, [*earlier, *call.processors], attention_mask=mask)[0].cpu().double()
        )
    before = logprobs(model, prompt, ids, earlier, attention_mask=mask)[0].cpu().double()
    # A token that the plain model rules out stays ruled out.
    ratios = (after - before).exp().where(before.isfinite(), 1).tolist()
    texts = token_texts(tokenizer, completion.prompt_ids, completion.ids)
    rows = zip(completion.ids, texts, before.exp().tolist(), after.exp().tolist(), ratios, strict=True)
    tokens = (
        SteeredToken(
            token, text, plain, tuple(_value(trace[i], 0, token) for trace in traces), steered, ratio
        )
        for i, (token, text, plain, steered, ratio) in enumerate(rows)
    )
    return SteeredText(tokens_of(tokenizer).decode(completion.prompt_ids, special=True), tuple(tokens))


def trace_table(trace: Sequence[TraceStep], tokenizer: Any, sequences: Any, row: int = 0) -> SteeredText:
    """One row of a traced generation: its tokens, with their probabilities before and after the shift.

    The model is not run again. The probabilities are those on either side of that processor, so earlier
    processors and vectors are in both. A token that was no candidate has only its ``ratio``. Padding is left
    out, and a row stops at its EOS. For beam search, whose rows change places, use `explain`. Several
    sequences for one prompt can look like beams; then pass the output of ``return_dict_in_generate=True``.

    Args:
        trace: the list that one processor filled during one call of ``generate``, without beams.
        sequences: what that call returned.
    """
    check_tokenizer(tokenizer)
    check_count("row", row, 0)
    sequences = _checked_sequences(trace, sequences)
    if row >= len(sequences):
        raise ValueError(f"row must be below {len(sequences)}, the number of sequences; got {row}")
    ids, start = sequences[row].tolist(), trace[0].prefix_length
    prompt = list(dropwhile(lambda token: token == tokenizer.pad_token_id, ids[:start]))
    live = sum(bool(step.counts[row]) for step in trace)  # steerx's loop drops a row that has ended
    new = _unpadded(tokenizer, ids[start : start + live])
    rows = zip(trace, new, token_texts(tokenizer, prompt, new), strict=False)
    tokens = tuple(_from_step(step, row, token, text) for step, token, text in rows)
    return SteeredText(tokens_of(tokenizer).decode(prompt, special=True), tokens)


def _slot(step: TraceStep, row: int, token: int) -> int | None:
    candidates = step.candidate_ids[row].tolist()
    return candidates.index(token) if token in candidates else None


def _value(step: TraceStep, row: int, token: int) -> float | None:
    slot = _slot(step, row, token)
    return None if slot is None else float(step.values[row, slot])


def _from_step(step: TraceStep, row: int, token: int, text: str) -> SteeredToken:
    slot, count = _slot(step, row, token), int(step.counts[row])
    if slot is None:
        # The other tokens keep their scores, so each changes as their total does.
        before, after = (max(1 - float(p[row, :count].double().sum()), 0) for p in (step.before, step.after))
        return SteeredToken(token, text, None, (None,), None, _ratio(before, after))
    before, value, after = (float(field[row, slot]) for field in (step.before, step.values, step.after))
    return SteeredToken(token, text, before, (value,), after, _ratio(before, after))


def _ratio(before: float, after: float) -> float:
    """Probabilities that have underflowed count as the least that float32 holds."""
    least = torch.finfo(torch.float32).tiny
    return max(after, least) / max(before, least)


def _checked_sequences(trace: Sequence[TraceStep], output: Any) -> Tensor:
    if not isinstance(trace, Sequence) or not all(isinstance(step, TraceStep) for step in trace):
        raise TypeError("trace must be the list that was passed to a processor as trace=")
    sequences = getattr(output, "sequences", output)
    if not isinstance(sequences, Tensor) or sequences.ndim != 2 or sequences.is_floating_point():
        raise TypeError("sequences must be what generate returned: token ids [B, T], or an output with them")
    if not trace:
        raise ValueError("trace is empty: pass it to a processor as trace=, then generate")
    start = trace[0].prefix_length
    if any(step.prefix_length != start + i for i, step in enumerate(trace)):
        raise ValueError(
            "trace holds more than one generation or processor: give each processor its own list, "
            "and clear it between calls"
        )
    if hasattr(output, "beam_indices") or len(trace[0].counts) != len(sequences):
        raise ValueError(
            f"trace's {len(trace[0].counts)} rows do not follow the {len(sequences)} sequences. "
            "Beams change rows at each step, so use steerx.explain for them"
        )
    # Beams share their prompt, and their processors are handed log-probabilities in place of logits.
    shared = len(sequences) > 1 and torch.equal(sequences[0, :start], sequences[1, :start])
    if output is sequences and shared and _LEAST_BEST < float(trace[0].scores.max()) <= 0:
        raise ValueError(
            "trace may be of beam search. Beams change rows at each step, so use steerx.explain for them; "
            "otherwise generate with return_dict_in_generate=True, and pass that output"
        )
    if start + len(trace) - sequences.shape[1] not in (0, 1):  # generate may notice the end a step late
        raise ValueError(
            f"trace is of {start} + {len(trace)} tokens, but sequences has {sequences.shape[1]}: "
            "pass all that the traced call returned, with the prompts"
        )
    return sequences


def _unpadded(tokenizer: Any, ids: list[int]) -> list[int]:
    """``ids`` up to the token that ended the row. It and the padding after it are special tokens."""
    special = {token for token, added in tokenizer.added_tokens_decoder.items() if added.special}
    end = len(ids)
    while end and ids[end - 1] in special:
        end -= 1
    only_padding = end < len(ids) and ids[end] == tokenizer.pad_token_id != tokenizer.eos_token_id
    return ids[: end if only_padding else end + 1]
