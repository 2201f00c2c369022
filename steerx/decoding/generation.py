"""The model's side of `steerx.decode`: prefill, one step, and handing over to transformers' own loops."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from contextlib import AbstractContextManager
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from transformers import LogitsProcessorList
from transformers.generation import GenerateDecoderOnlyOutput, GenerationMode
from transformers.generation.utils import GENERATION_MODES_MAPPING

from steerx.candidates.caller import Caller, announcing
from steerx.candidates.dropin import beyond_text, prompt_count, text_mask
from steerx.candidates.faults import Faults
from steerx.candidates.prefix import Prefix, take_rows
from steerx.candidates.session import Session
from steerx.decoding.seeds import generator_of, seeded
from steerx.hf.caches import cache_name, forkable_cache
from steerx.hf.linears import fast_linears
from steerx.hf.parallel import common_seed
from steerx.hf.structure import TextStack, text_stack
from steerx.processors.guidance import check_scores

_BEAMS = (GenerationMode.BEAM_SEARCH, GenerationMode.BEAM_SAMPLE)
# Speculation never changes the distribution, so a plain loop may stand in for it.
_PLAIN = (GenerationMode.GREEDY_SEARCH, GenerationMode.SAMPLE, GenerationMode.ASSISTED_GENERATION)


class Generation:
    """One call of generate, from the arguments that it gives a ``custom_generate`` function."""

    def __init__(
        self,
        model: Any,
        prompt: Tensor,
        processors: Any,
        criteria: Any,
        config: Any,
        kwargs: dict[str, Any],
        seed: int | None,
        withheld: Mapping[str, Any],
    ) -> None:
        self.model, self.prompt, self.config, self.kwargs = model, prompt, config, kwargs
        self.processors, self.criteria = processors, criteria
        self.session = Session(prompt.shape[1], processors, model)
        self.session.beyond_text = beyond_text(kwargs, prompt, config)
        self.session.prompts = prompt_count(prompt, config)
        options = model._extract_generation_mode_kwargs(None, {}, withheld.get("synced_gpus"), None, None)
        self.streamer, self._synced = withheld.get("streamer"), options["synced_gpus"]
        self._cache_given = getattr(forkable_cache(kwargs), "_is_user_defined", False)
        self._prefix: Prefix | None = None
        self._rows: Tensor | slice = slice(None)  # the session's, on the CPU
        self._seed = common_seed(model, seed) if config.do_sample else None
        self.session.generator = generator_of(self._seed, prompt.device)

    @cached_property
    def stack(self) -> TextStack:
        return text_stack(self.model)

    @property
    def ends(self) -> list[Tensor]:
        """The ids that finish a row."""
        return [criterion.eos_token_id for criterion in self.criteria if hasattr(criterion, "eos_token_id")]

    @property
    def pad(self) -> Tensor | None:
        """What finished rows are filled with. Without an EOS token they go on until all have finished."""
        return self.config._pad_token_tensor.to(self.prompt.device) if self.ends else None

    @property
    def shows_every_row(self) -> bool:
        """Whether the caller gets to see finished rows' scores or cache."""
        return bool(self.config.return_dict_in_generate or self._cache_given)

    def needs_stock_loop(self) -> bool:
        config, mode = self.config, self.config.get_generation_mode()
        if mode not in (*_PLAIN, *_BEAMS):
            raise ValueError(f"steerx.decode does not do {mode.value}; leave out custom_generate")
        return bool(
            mode in _BEAMS
            or self._synced
            or self.model.config.is_encoder_decoder
            or config.output_attentions
            or config.output_hidden_states
            or not config.use_cache
            or forkable_cache(self.kwargs) is None
            or not self.session.cacheable(self.stack)
        )

    def run_stock_loop(self) -> Any:
        if self.config.get_generation_mode() not in _BEAMS:
            mode, options = GenerationMode.SAMPLE, {"streamer": self.streamer}
        elif self.streamer is None:
            mode, options = GenerationMode.BEAM_SEARCH, {}
        else:
            raise ValueError("a streamer cannot be used with beam search")
        loop = getattr(self.model, GENERATION_MODES_MAPPING[mode])
        arguments = (
            self.prompt,
            LogitsProcessorList([*self.processors, _checked]),
            self.criteria,
            self.config,
        )
        caller = Caller(self.model, self.config, self.prompt, self.kwargs, self.processors)
        with seeded(self._seed), announcing(caller):
            return loop(*arguments, synced_gpus=self._synced, **options, **self.kwargs)

    def running(self) -> AbstractContextManager[None]:
        """The block for `prefill` and every `advance`."""
        return self.stack.running(fast_linears(self.model))

    def prefill(self) -> Tensor:
        """Read the prompt. Gives the logits ``[B, V]`` of the first new token."""
        outputs = self.model._prefill(self.prompt, self.config, self.kwargs, is_first_iteration=True)
        return self._finish_step(outputs, self.prompt)

    def were_tried(self, tokens: Tensor) -> Tensor:
        """``[B]``: whether this step's forward over candidates held each row's token."""
        session = self.session
        if session.prefix is None or session.prefix.tried is None:
            return torch.zeros_like(tokens, dtype=torch.bool)
        return session.spread(
            session.prefix.tried.find(session.live(tokens)[:, None])[0][:, 0].to(tokens.device)
        )

    def advance(self, input_ids: Tensor, tried: Tensor, unfinished: Tensor | None = None) -> Tensor:
        """Read the last column of ``input_ids``, and give the next logits.

        ``tried`` is from `were_tried`. Rows that ``unfinished [B]`` marks False are dropped for good; their
        logits are zero. Both are on the CPU.
        """
        session, keep = self.session, None
        if unfinished is not None and session.prefix is not None:
            before = unfinished[self._rows]
            if not before.all():
                self._rows = unfinished.nonzero()[:, 0]
                keep, session.rows = (
                    rows.to(input_ids.device) for rows in (before.nonzero()[:, 0], self._rows)
                )
                self.kwargs = take_rows(self.kwargs, keep, len(before))
        live = session.live(input_ids)
        with session.forwarding(self.model):
            if session.prefix is not None:
                all_tried = bool(tried[self._rows].all())
                outputs = session.prefix.head(*session.prefix.advance(live[:, -1], keep, all_tried))
            else:
                inputs = self.model.prepare_inputs_for_generation(live, next_sequence_length=1, **self.kwargs)
                outputs = self.model(**inputs, return_dict=True)
        return self._finish_step(outputs, input_ids)

    def _finish_step(self, outputs: Any, input_ids: Tensor) -> Tensor:
        session = self.session
        self.kwargs = self.model._update_model_kwargs_for_generation(outputs, self.kwargs)
        cache = forkable_cache(self.kwargs)
        if self._prefix is None or self._prefix.cache.cache is not cache:
            self._prefix = Prefix(self.stack, cache, fast=False)
        session.prefix = self._prefix if self._prefix.expect(session.live(input_ids), self.kwargs) else None

        mask = text_mask(self.kwargs, input_ids)
        session.begin_step(input_ids, None if mask is None else session.spread(mask))
        return session.spread(outputs.logits[:, -1].to(input_ids.device, torch.float32, copy=True))

    def output(self, sequences: Any, scores: Any, logits: Any) -> Any:
        if not self.config.return_dict_in_generate:
            return sequences
        field = dataclasses.fields(GenerateDecoderOnlyOutput)[-1].name  # the cache, under this version's name
        cache: Any = {field: self.kwargs.get(cache_name(self.kwargs) or "")}
        return GenerateDecoderOnlyOutput(sequences=sequences, scores=scores, logits=logits, **cache)


def _checked(input_ids: Tensor, scores: Tensor) -> Tensor:
    check_scores(scores, faults := Faults())
    faults.settle()
    return scores
