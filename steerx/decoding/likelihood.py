"""Log-probabilities of a given continuation, under the plain or the steered model."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from steerx._support.cleanup import contained
from steerx.candidates.current import give_states
from steerx.candidates.session import Session
from steerx.controls import Controls, attached
from steerx.decoding.sampling import apply
from steerx.hf.structure import TextStack, text_stack
from steerx.hf.text_logits import forced_logits


@torch.no_grad()
@contained
def logprobs(
    model: Any,
    input_ids: Tensor,
    continuation_ids: Tensor,
    logits_processor: Sequence[Any] | None = None,
    *,
    control: Controls = None,
    attention_mask: Tensor | None = None,
    continuation_mask: Tensor | None = None,
) -> Tensor:
    """Float32 ``[B, T]``: the log-probability with which sampling would choose each given token.

    Only the given processors are applied. To match a call of generate, end the list with its warpers
    (its default is top-k 50).

    A banned token gets -inf.

    Args:
        input_ids: prompts ``[B, P]`` padded on the left, or one prompt ``[1, P]`` for all rows.
        continuation_ids: ``[B, T]``.
        control: as in `steerx.generate`. It acts after the processors.
        attention_mask: of the prompts. It is needed for padded prompts, unless the model has a pad
            token that is neither its BOS nor an EOS.
        continuation_mask: 0 where a continuation is padded on the right. Those entries are 0.
    """
    stack = text_stack(model)
    input_ids = _checked_ids("input_ids", input_ids, stack)
    counted = None
    if continuation_mask is not None and isinstance(continuation_ids, Tensor):
        counted = _checked_mask("continuation_mask", continuation_mask, continuation_ids)
        continuation_ids = continuation_ids.masked_fill(counted == 0, 0)  # padding may be any number
    continuation_ids = _checked_ids("continuation_ids", continuation_ids, stack)
    batch, length = continuation_ids.shape
    if len(input_ids) not in (1, batch) or not input_ids.shape[1]:
        raise ValueError(f"input_ids must have shape [{batch} or 1, 1 or more], got {list(input_ids.shape)}")
    mask = (
        stack.mask_of(input_ids)
        if attention_mask is None
        else _checked_mask("attention_mask", attention_mask, input_ids)
    )
    if not mask[:, -1].all():
        raise ValueError("attention_mask: prompts must be padded on the left")
    result = torch.zeros(batch, length, device=stack.device)
    if not result.numel():
        return result

    start = input_ids.shape[1]
    ids = torch.cat([input_ids.expand(batch, -1), continuation_ids], dim=1)[:, :-1]
    call = attached(control, model, input_ids, mask)
    mask = torch.nn.functional.pad(mask.expand(batch, -1), (0, length - 1), value=1)
    processors = (
        [logits_processor]
        if callable(logits_processor) and not isinstance(logits_processor, list)
        else list(logits_processor or ())
    )
    processors += call.processors
    session = Session(start, processors, stack.model)
    with call.editing(), session.driving():
        session.begin_step(ids, mask)
        for step, (logits, states) in enumerate(forced_logits(stack, ids, mask, length)):
            tokens = session.next_tokens = continuation_ids[:, step]
            session.begin_step(ids[:, : start + step], mask[:, : start + step])
            give_states(session, states)
            scores = apply(processors, session.input_ids, logits.to(ids.device, torch.float32, copy=True))
            result[:, step] = scores.log_softmax(dim=-1).gather(1, tokens[:, None])[:, 0]
    return result if counted is None else result.masked_fill_(counted.to(result.device) == 0, 0)


def _checked_ids(name: str, ids: Tensor, stack: TextStack) -> Tensor:
    if not isinstance(ids, Tensor) or ids.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"{name} must be a tensor of token ids")
    if ids.ndim != 2:
        raise ValueError(f"{name} must have two dimensions, got shape {list(ids.shape)}")
    if ((ids < 0) | (ids >= stack.vocabulary)).any():
        raise ValueError(f"{name} must be from 0 to {stack.vocabulary - 1}")
    return ids.to(stack.device, torch.long)


def _checked_mask(name: str, mask: Tensor, ids: Tensor) -> Tensor:
    if not isinstance(mask, Tensor) or mask.shape != ids.shape:
        raise ValueError(f"{name} must be a tensor of shape {list(ids.shape)}")
    return mask.to(ids.device, torch.long)
