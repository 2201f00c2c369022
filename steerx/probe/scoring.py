"""Reading a probe off texts, conversations and tokenised prompts."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch import Tensor

from steerx._support.arguments import check_count, check_known_ids
from steerx.examples.encoding import Example, Examples
from steerx.examples.reading import Reading
from steerx.hf.structure import text_stack
from steerx.text import Prompt, TemplateOptions, checked_conversation
from steerx.text.prompts import listed_prompts
from steerx.text.turns import UserTurn

if TYPE_CHECKING:
    from steerx.probe.probe import Probe

ScoredPositions = Literal["last", "all"] | int | slice | Sequence[int]

_REQUEST = "Say something."  # what a text answers, if a probe of answers is given no prompt
_NO_LIMIT = 1 << 30


def encoded(
    probe: Probe,
    model: Any,
    tokenizer: Any,
    texts: Iterable[Prompt],
    prompt: Prompt | None,
    system: str | None,
    options: TemplateOptions,
    in_context: bool = False,
) -> list[Example]:
    """Each text as the probe's examples were read. ``in_context`` keeps a conversation whole in any case."""
    found: dict[int, Example] = {}
    groups: dict[bool, dict[int, Prompt]] = {False: {}, True: {}}
    for index, text in enumerate(listed_prompts(texts, "texts")):
        read = _as_fitted(probe, f"texts[{index}]", text, prompt, in_context)
        groups[isinstance(read, list)][index] = read
    for is_chat, group in groups.items():
        lead = prompt if isinstance(prompt, str) and not is_chat else None
        framing = (system, options) if is_chat else (None, None)
        examples = Examples(group.values(), (), lead, "raw", None, _NO_LIMIT, 1, False, None, *framing)
        found.update(zip(group, list(examples.encode(model, tokenizer)) if group else (), strict=True))
    for index, example in found.items():
        if not example.ids:
            raise ValueError(f"texts[{index}] is blank, so it has no score")
    return [replace(found[index], index=index) for index in sorted(found)]


def _as_fitted(probe: Probe, name: str, text: Prompt, prompt: Prompt | None, in_context: bool) -> Prompt:
    if not isinstance(text, str):
        if prompt is not None:
            raise ValueError(f"{name} is a conversation, so it takes no prompt")
        messages = checked_conversation(name, text)
        return messages[-1]["content"] if probe.prompt_format == "raw" and not in_context else messages
    if probe.prompt_format == "raw" and not (in_context and isinstance(prompt, list)):
        return text
    if probe.prompt_format == "chat_prompt" and prompt is None:
        return [{"role": "user", "content": text}]
    asked = prompt if isinstance(prompt, list) else [{"role": "user", "content": prompt or _REQUEST}]
    return [*asked, {"role": "assistant", "content": text}]


def from_ids(model: Any, input_ids: Tensor, mask: Tensor | None, turn: UserTurn | None) -> list[Example]:
    """The rows without their padding. Where ``turn`` finds a last user message, that alone."""
    if not isinstance(input_ids, Tensor) or input_ids.ndim != 2 or input_ids.is_floating_point():
        raise TypeError("input_ids must be token ids [prompts, T]")
    if mask is not None and mask.shape != input_ids.shape:
        raise ValueError(f"attention_mask has shape {list(mask.shape)}, not {list(input_ids.shape)}")
    stack, found = text_stack(model), []
    limit, lead = stack.max_positions or _NO_LIMIT, getattr(stack.config, "bos_token_id", None)
    for index, row in enumerate(input_ids):
        ids = (row if mask is None else row[mask[index].to(row.device) != 0]).tolist()
        if not ids:
            raise ValueError(f"row {index} of input_ids is all padding, so it has no score")
        ids = turn.alone(ids) if turn else ids
        check_known_ids(ids, stack.vocabulary)
        if len(ids) == 1:  # as in a fit, the only token must not sit at position 0
            ids = [ids[0] if lead is None else lead, *ids]
        found.append(Example(0, index, (ids[0], *ids[1:][1 - limit :]), 1))
    return found


def token_margins(
    probe: Probe, model: Any, examples: Sequence[Example], batch_size: int
) -> Iterator[tuple[Example, Tensor]]:
    """Each example with a margin for each of its ids: NaN for an attention sink, which says nothing."""
    whole = (replace(example, start=1) for example in examples)
    for batch in Reading(model, whole, [probe.site], True, batch_size).batches():
        margins, owners, columns = (
            probe.margins(batch.states[0]).cpu(),
            batch.owners.cpu(),
            batch.columns.cpu(),
        )
        for at, example in enumerate(batch.examples):
            row = torch.full((len(example.ids),), torch.nan, dtype=torch.float32, device="cpu")
            yield examples[example.index], row.index_put_((columns[owners == at],), margins[owners == at])


def token_probabilities(probe: Probe, model: Any, example: Example) -> Tensor:
    _, margins = next(token_margins(probe, model, [example], 1))
    return probe.log_odds(margins.nan_to_num()).sigmoid()


def pooled_margins(
    probe: Probe, model: Any, examples: Sequence[Example], positions: ScoredPositions | None, batch_size: int
) -> Tensor:
    """``[n]``: the mean margin at ``positions`` of each example's own tokens, and 0 if all are sinks."""
    chosen = None if positions is None else _index(positions)
    pooled = torch.zeros(len(examples), dtype=torch.float32, device="cpu")
    for example, margins in token_margins(probe, model, examples, batch_size):
        own = margins[example.first :]
        if positions is None and probe.peaks:
            own = own[~own.isnan()].sort().values
        try:
            own = own[~own.isnan()][-1:] if chosen is None else own[chosen]
        except IndexError:
            raise ValueError(
                f"positions is {positions}, but texts[{example.index}] has {len(own)} tokens"
            ) from None
        pooled[example.index] = own.nanmean().nan_to_num()
    return pooled


def _index(positions: ScoredPositions) -> slice | list[int] | None:
    if isinstance(positions, str):
        if positions not in ("last", "all"):
            raise ValueError(
                f"positions must be 'last', 'all', an index, a list or a slice; got {positions!r}"
            )
        return None if positions == "last" else slice(None)
    if isinstance(positions, slice):
        return positions
    places: list[Any] = list(positions) if isinstance(positions, Iterable) else [positions]
    if not places:
        raise ValueError("positions must name at least one token")
    for place in places:
        check_count("positions", place, -_NO_LIMIT)
    return places
