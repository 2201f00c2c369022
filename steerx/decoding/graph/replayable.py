"""Which logits processors a CUDA graph can hold, and their forms that need no Python at replay."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor

from steerx.decoding.sampling import is_warper
from steerx.heads.processor import ValueHead
from steerx.processors.guidance import ValueGuidance, is_plain_guidance
from steerx.processors.margins import MarginValue

_MIN_LENGTHS = (transformers.MinLengthLogitsProcessor, transformers.MinNewTokensLengthLogitsProcessor)
_MAX_CANDIDATES = 8192  # in a batch; a graph cannot split its forward into chunks


def processors_key(processors: Sequence[Any], model: Any, logits: Tensor) -> list[Any] | None:
    """All that the processors' captured work depends on, or None if it cannot be captured."""
    keys = [_key(processor, model) for processor in processors]
    probes = [index for index, processor in enumerate(processors) if reads_a_probe(processor)]
    if None in keys or (probes and probes[-1] - probes[0] >= len(probes)):
        return None  # probes are sure to share their forward only if nothing comes between them
    candidates = len(logits) * sum(processors[index].width(logits) for index in probes)
    return keys if candidates <= _MAX_CANDIDATES else None


def reads_a_probe(processor: Any) -> bool:
    return isinstance(processor, ValueGuidance) and isinstance(processor.value, MarginValue)


def _key(processor: Any, model: Any) -> Any:
    if type(processor) in _MIN_LENGTHS:
        return ("min_length", processor.eos_token_id.tolist())
    if type(processor) is transformers.RepetitionPenaltyLogitsProcessor:
        return ("repetition", processor.penalty)
    if is_warper(processor):
        return (
            None
            if type(processor) is transformers.EtaLogitsWarper
            else (type(processor), dict(vars(processor)))
        )
    if not is_plain_guidance(processor):
        return None
    if processor.trace is not None or processor.shortlist or isinstance(processor.beta, Tensor):
        return None
    value = processor.value
    if type(processor) is ValueHead and value.stack.model is model:
        return (processor.head, processor.beta)
    if type(value) is not MarginValue or value.stack.model is not model or value.chunk_size:
        return None
    settings = ("top_k", "top_p", "max_candidates", "beta", "normalize", "invert", "mask_non_candidates")
    return (value.probe, *(getattr(processor, name) for name in settings))


def token_flags(ids: Sequence[Tensor], logits: Tensor) -> Tensor:
    """``[V]``, True at each of ``ids``."""
    listed = logits.new_tensor([token for part in ids for token in part.flatten().tolist()], dtype=torch.long)
    return torch.isin(torch.arange(logits.shape[1], device=logits.device), listed)


class Replayable:
    """Rewrites processors that read the text's length off its shape, to read it from ``length [1]``.

    It owns the tensors that the captured processors read, so it must live as long as the graph.
    """

    def __init__(self, count: int, logits: Tensor, length: Tensor) -> None:
        self._logits, self._length = logits, length
        self._limits = length.new_zeros(count, len(logits), 1)  # what differs between calls
        self._constants: list[Tensor] = []

    def rewrite(self, index: int, processor: Any) -> Callable[[Tensor, Tensor], Tensor]:
        if type(processor) in _MIN_LENGTHS:
            self._constants.append(token_flags([processor.eos_token_id], self._logits))
            return partial(self._min_length, self._limits[index], self._constants[-1])
        if type(processor) is transformers.RepetitionPenaltyLogitsProcessor:
            return partial(self._repetition, self._limits[index], type(processor)(processor.penalty))
        if reads_a_probe(processor):
            self._constants.append(processor.value.weight_on(self._logits.device))
        if isinstance(processor, ValueHead):
            head = processor.value.head_on(self._logits.device)
            self._constants += [*head.tensors().values(), processor.value.unembedding()]
        return processor

    def load(self, processors: Sequence[Any]) -> None:
        for limit, processor in zip(self._limits, processors, strict=True):
            if type(processor) is transformers.MinLengthLogitsProcessor:
                limit[:] = processor.min_length
            elif type(processor) is transformers.MinNewTokensLengthLogitsProcessor:
                limit[:] = processor.prompt_length_to_skip + processor.min_new_tokens
            elif type(processor) is transformers.RepetitionPenaltyLogitsProcessor:
                limit[:, 0] = 0 if processor.prompt_ignore_length is None else processor.prompt_ignore_length

    def _min_length(self, limit: Tensor, ends: Tensor, input_ids: Tensor, scores: Tensor) -> Tensor:
        return scores.masked_fill(ends & (self._length < limit), -torch.inf)

    def _repetition(self, skip: Tensor, penalize: Any, input_ids: Tensor, scores: Tensor) -> Tensor:
        # Columns that don't count repeat the last token, which is penalised once however often it occurs.
        columns = torch.arange(input_ids.shape[1], device=input_ids.device)
        last = input_ids.index_select(1, self._length - 1)
        seen = input_ids.where((columns >= skip) & (columns < self._length), last)
        return penalize(seen, scores).where(self._length > skip, scores)
