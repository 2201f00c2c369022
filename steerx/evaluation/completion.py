"""From prompts to texts: batched, and under one seed the same however the work is split or resumed."""

from __future__ import annotations

import random
import secrets
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, TypeVar

import torch
from torch import Tensor
from transformers import StoppingCriteriaList, StopStringCriteria

from steerx._support import ranks
from steerx._support.arguments import check_count
from steerx._support.limits import MAX_BATCH_SIZE
from steerx._support.progress import progress_bar
from steerx.controls.call import Call
from steerx.controls.control import Controls, attached, listed, single_strength
from steerx.decoding.loop import generate_call, generation_setting
from steerx.hf.parallel import check_replicas
from steerx.hf.structure import evaluating, text_stack
from steerx.text import Encoded, Prompt, TemplateOptions, decode_reply, encode_prompts, padded

T = TypeVar("T")

_USUAL = {"do_sample": True, "num_beams": 1}  # in place of the model's own; a caller may change them
_FIXED = {"num_return_sequences": 1, "return_dict_in_generate": False, "max_length": None}


@dataclass(frozen=True)
class Completion:
    """One prompt's result. ``text`` is the answer, and ``reasoning`` is what the model wrote before it."""

    prompt: Prompt
    text: str  # the new text alone, without any reasoning
    prompt_ids: tuple[int, ...]
    ids: tuple[int, ...]  # with the EOS, if one ended the text
    reasoning: str = ""


def complete(
    model: Any,
    tokenizer: Any,
    prompts: Iterable[Prompt],
    control: Controls = None,
    *,
    chat: bool | None = None,
    instruction: str | None = None,
    system: str | None = None,
    template_options: TemplateOptions = None,
    max_new_tokens: int = 64,
    batch_size: int = 16,
    seed: int | None = None,
    start: int = 0,
    group: Any = None,
    progress: bool | None = None,
    **generation: Any,
) -> Iterator[Completion]:
    """One completion for each prompt, in order, as each batch is finished.

    Every prompt is checked first. A special token's name in a message stays text, so pass ``chat=False`` for
    prompts that you templated yourself. The model's own beams and ``max_length`` are ignored, and the global
    random state is left alone.

    If the template has no place for a system message where it stands, it joins the first system message, or
    else the first user message. If it would leave out any other message, ValueError names it. An earlier
    answer's ``reasoning`` key, or its own reasoning block, is its reasoning, which most templates keep only
    for the last answer.

    Args:
        prompts: texts, or lists of chat messages. If the last is the assistant's, the model goes on with it.
        control: one, or a list.
        chat: whether to use the chat template. By default, if the tokenizer has one.
        instruction: put before each prompt, or before a conversation's last user message.
        system: a system prompt for every conversation. Without a chat template it is put before the prompt.
        template_options: variables of the chat template, such as ``{"enable_thinking": False}``.
        seed: with ``batch_size`` it fixes the texts. Without one, each call samples afresh.
        start: how many prompts to skip, to resume a run.
        group: a torch.distributed group whose ranks share the batches. Each rank yields every completion.
        generation: arguments of `steerx.generate`. By default it samples, without beams.
    """
    controls = listed(control)
    for each in controls:
        single_strength(each)  # refuses a beta for each prompt, which batches would cut apart
    check_count("start", start, 0)
    seed = secrets.randbits(63) if seed is None else seed
    writer = Writer(model, tokenizer, max_new_tokens, batch_size, seed, generation)
    encoded = encode_prompts(
        model,
        tokenizer,
        prompts,
        chat,
        max_new_tokens,
        instruction,
        system=system,
        template_options=template_options,
    )
    batches = writer.batches(encoded)
    first, skipped = divmod(start, batch_size)
    check_replicas(model, group)

    def completions() -> Iterator[Completion]:
        with progress_bar("Writing", sum(map(len, batches)), progress, first * batch_size) as bar:
            indices = range(first, len(batches))
            for batch in in_order(
                lambda index: writer.write(controls, batches[index], index), indices, group
            ):
                bar.update(len(batch))
                yield from batch

    return islice(completions(), skipped, None)


@dataclass(frozen=True, eq=False)
class Writer:
    """A model and the settings with which it answers batches of prompts."""

    model: Any
    tokenizer: Any
    max_new_tokens: int
    batch_size: int
    seed: int
    generation: Mapping[str, Any]

    def __post_init__(self) -> None:
        check_count("batch_size", self.batch_size, 1, MAX_BATCH_SIZE)
        check_count("seed", self.seed, 0)
        for name in (*_FIXED, "pad_token_id"):
            if name in self.generation:
                raise TypeError(f"{name} cannot be set here: each prompt gets one text of max_new_tokens")

    def batches(self, prompts: Sequence[Encoded]) -> list[Sequence[Encoded]]:
        return [prompts[at : at + self.batch_size] for at in range(0, len(prompts), self.batch_size)]

    def write(self, controls: Controls, batch: Sequence[Encoded], index: int) -> list[Completion]:
        """Answer a batch, with the random numbers that belong to its ``index``."""
        return self.answer(self.attach(controls, batch), batch, index)

    def attach(self, controls: Controls, batch: Sequence[Encoded]) -> Call:
        prompts = padded([prompt.ids for prompt in batch], "left", text_stack(self.model).device)
        return attached(controls, self.model, *prompts)

    def answer(self, call: Call, batch: Sequence[Encoded], index: int) -> list[Completion]:
        """`write`, for the call that `attach` made of this batch."""
        options, ends = self._options(), self._ends()
        input_ids, mask = call.input_ids, call.attention_mask
        assert input_ids is not None
        stopped: dict[int, int] = {}
        if options["stopping_criteria"] and len(batch) > 1 and self._setting("num_beams", options) == 1:
            options["stopping_criteria"] = _noting(options["stopping_criteria"], stopped)
        with evaluating(self.model):
            output = generate_call(
                call,
                input_ids=input_ids,
                attention_mask=mask,
                seed=random.Random(f"{self.seed} {index}").getrandbits(63),
                pad_token_id=next(iter(ends), 0),
                **options,
            )
        rows = (row[input_ids.shape[1] : stopped.get(at)] for at, row in enumerate(output.tolist()))
        return [self._completion(prompt, row, ends) for prompt, row in zip(batch, rows, strict=True)]

    def _options(self) -> dict[str, Any]:
        config = self.generation.get("generation_config")
        usual = {name: value for name, value in _USUAL.items() if getattr(config, name, None) is None}
        options = {**usual, **self.generation, **_FIXED, "max_new_tokens": self.max_new_tokens}
        criteria = StoppingCriteriaList(options.get("stopping_criteria") or ())
        if stop_strings := self._setting("stop_strings", options):
            criteria.append(StopStringCriteria(self.tokenizer, stop_strings))
        return {**options, "stopping_criteria": criteria, "stop_strings": None}

    def _setting(self, name: str, options: Mapping[str, Any]) -> Any:
        return generation_setting(name, self.model, dict(options))

    def _ends(self) -> list[int]:
        ends = self._setting("eos_token_id", self.generation)
        return [] if ends is None else torch.as_tensor(ends).flatten().tolist()

    def _completion(self, prompt: Encoded, row: list[int], ends: list[int]) -> Completion:
        ids = row[: next((at + 1 for at, token in enumerate(row) if token in ends), len(row))]
        text, reasoning = decode_reply(self.tokenizer, prompt.ids, ids)
        return Completion(prompt.prompt, text, prompt.ids, tuple(ids), reasoning)


def _noting(criteria: StoppingCriteriaList, stopped: dict[int, int]) -> StoppingCriteriaList:
    """Note the length at which each row stops, since the padding after it looks like an EOS."""

    def stop(input_ids: Tensor, scores: Any, **more: Any) -> Tensor:
        done: Tensor = criteria(input_ids, scores, **more)  # type: ignore[arg-type]
        for row in done.nonzero()[:, 0].tolist():
            stopped.setdefault(row, input_ids.shape[1])
        return done

    return StoppingCriteriaList([stop])


def in_order(work: Callable[[int], T], indices: range, group: Any) -> Iterator[T]:
    """``work(index)`` for each index, on every rank, though each is computed by one."""
    size = ranks.place(group)[1]
    for at in range(0, len(indices), size):
        mine = ranks.share(indices[at : at + size], group)
        for results in ranks.together(lambda: [*map(work, mine)], group):  # noqa: B023
            yield from results
