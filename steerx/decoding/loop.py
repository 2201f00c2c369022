"""A decoding loop for ``generate(custom_generate=...)`` that spends one forward on each token."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from transformers import LogitsProcessorList, StoppingCriteriaList, StopStringCriteria

from steerx._support.cleanup import contained
from steerx.candidates.caller import withheld_arguments
from steerx.candidates.session import Session
from steerx.controls import Call, Controls, attached
from steerx.decoding.generation import Generation
from steerx.decoding.graph.step import decode_in_graph
from steerx.decoding.narrowing import can_narrow, sample_narrowly
from steerx.decoding.pruning import can_be_lazy, choose_from_shortlist, choose_lazily, shortlisting
from steerx.decoding.sampling import apply, greedy, sample, split_warpers
from steerx.decoding.seeds import check_seed, seeded
from steerx.hf.linears import packing
from steerx.ops import checks


def generate(
    model: Any,
    *args: Any,
    control: Controls = None,
    optimize: bool = False,
    seed: int | None = None,
    **kwargs: Any,
) -> Any:
    """``model.generate`` on the `decode` loop. It takes the same arguments and gives the same output.

    It is ``model.generate(..., custom_generate=steerx.decode)``, and also carries across what transformers
    keeps from a custom loop: the streamer, the tokenizer of ``stop_strings`` and ``assistant_model``. Greedy
    tokens are the same as with a drop-in processor, up to rounding. Samples have the same distribution, but
    one seed gives different ones.

    The model is left as found, and can be copied, saved or used by other threads meanwhile.

    - Under SASA, your own hooks on the model's layers see B x K rows of one token, and the chosen token does
      not pass through again. So ``adapter_names=``, like any hook that assumes B rows, fails.
    - A compiled model runs eagerly during steerx's forwards. PEFT adapters work, but prompt and prefix tuning
      are refused.
    - Beams, static caches, ``use_cache=False``, ``output_attentions`` and ``output_hidden_states`` run on
      transformers' loops. Prompt lookup is ignored. With an assistant model SASA is exact but slow.
    - Where there is no ordinary cache to borrow, SASA keeps its own. It then refuses images and
      ``inputs_embeds``, which token ids cannot reproduce.
    - ``cache_implementation="paged"`` is refused, because continuous batching drops every logits processor.

    Args:
        control: one or a list. It steers this call alone, and follows any ``logits_processor``.
        optimize, seed: see `decode`.
    """
    if "custom_generate" in kwargs:
        raise TypeError("steerx.generate supplies custom_generate itself")
    if not hasattr(model, "generate"):
        raise TypeError(f"model must be a transformers model that can generate, got {type(model).__name__}")
    input_ids = args[0] if args else kwargs.get("input_ids", kwargs.get("inputs"))
    call = attached(control, model, input_ids, kwargs.get("attention_mask"))
    return generate_call(call, *args, optimize=optimize, seed=seed, **kwargs)


@contained
def generate_call(
    call: Call, *args: Any, optimize: bool = False, seed: int | None = None, **kwargs: Any
) -> Any:
    """`generate` for a call that its controls have joined already."""
    if kwargs.get("cache_implementation") == "paged":
        raise ValueError(
            "cache_implementation='paged' hands the call to transformers' continuous batching, which runs no "
            "logits processor and no loop of steerx's; leave it out"
        )
    if call.processors:
        processors = [*(kwargs.get("logits_processor") or ()), *call.processors]
        kwargs["logits_processor"] = LogitsProcessorList(processors)
    with call.editing():
        return _generate(call.model, args, kwargs, optimize, seed)


def _generate(
    model: Any, args: tuple[Any, ...], kwargs: dict[str, Any], optimize: bool, seed: int | None
) -> Any:
    if kwargs.get("assistant_model") is not None or generation_setting("token_healing", model, kwargs):
        check_seed(seed)
        with seeded(seed):
            return model.generate(*args, **kwargs)  # generate keeps what these need from a custom loop
    stop_strings = generation_setting("stop_strings", model, kwargs)
    if stop_strings and kwargs.get("tokenizer") is not None:  # and the tokenizer too
        criteria = [
            *(kwargs.get("stopping_criteria") or ()),
            StopStringCriteria(kwargs["tokenizer"], stop_strings),
        ]
        kwargs.update(stopping_criteria=StoppingCriteriaList(criteria), stop_strings=None)
    withheld = {name: kwargs.get(name) for name in ("streamer", "synced_gpus")}
    return model.generate(
        *args, custom_generate=decode, optimize=optimize, seed=seed, withheld=withheld, **kwargs
    )


def generation_setting(name: str, model: Any, kwargs: dict[str, Any]) -> Any:
    if name in kwargs:
        return kwargs[name]
    return getattr(kwargs.get("generation_config"), name, None) or getattr(
        model.generation_config, name, None
    )


@torch.no_grad()
@contained
def decode(
    model: Any,
    input_ids: Tensor,
    logits_processor: LogitsProcessorList,
    stopping_criteria: StoppingCriteriaList,
    generation_config: Any,
    optimize: bool = False,
    seed: int | None = None,
    withheld: Mapping[str, Any] | None = None,
    **model_kwargs: Any,
) -> Any:
    """Pass this to ``model.generate`` as ``custom_generate``.

    It keeps the sampled candidate's keys, values and state, samples from the surviving tokens alone,
    and stops computing rows that have finished. Modes that it cannot speed up run on transformers' loops.

    Args:
        optimize: also use what costs memory or warm-up, and keep it for later calls.
        seed: sample with a generator of this call's own, and leave torch's global one alone. Without a
            seed it samples as ``model.generate`` does, so ``torch.manual_seed`` fixes the text.
        withheld: generate's ``streamer`` and ``synced_gpus``, which it keeps from a custom loop.
            `steerx.generate` passes them; otherwise they are looked up in generate's call.
    """
    checks.flag("optimize", optimize)
    check_seed(seed)
    withheld = withheld_arguments() if withheld is None else withheld
    generation = Generation(
        model, input_ids, logits_processor, stopping_criteria, generation_config, model_kwargs, seed, withheld
    )
    with packing() if optimize else nullcontext():
        return _run(generation, optimize)


def _run(generation: Generation, optimize: bool) -> Any:
    if generation.needs_stock_loop():
        return generation.run_stock_loop()
    with generation.running():
        logits = generation.prefill()
        output = decode_in_graph(generation, logits) if optimize else None
        if output is None:
            with generation.session.driving():
                output = _loop(generation, logits)
    if generation.streamer is not None:
        generation.streamer.end()
    return output


def _loop(generation: Generation, logits: Tensor) -> Any:
    config, input_ids, pad, session = generation.config, generation.prompt, generation.pad, generation.session
    all_scores: Any = () if config.return_dict_in_generate and config.output_scores else None
    all_logits: Any = () if config.return_dict_in_generate and config.output_logits else None
    unfinished = torch.ones(len(input_ids), dtype=torch.bool, device=input_ids.device)
    drops_rows = pad is not None and not generation.shows_every_row
    # A caller's own criterion may ask the streamer about this token.
    streams_first = any(not type(each).__module__.startswith("transformers.") for each in generation.criteria)
    while True:
        session.faults.awaited = True
        tokens, scores = choose(session, logits, config.do_sample, all_scores is not None)
        if all_scores is not None:
            all_scores += (scores,)
        del scores  # the next forward should not find a steered copy still in memory
        if all_logits is not None:
            all_logits += (logits,)
        if pad is not None:
            tokens = tokens.where(unfinished, pad)
        input_ids = torch.cat([input_ids, tokens[:, None]], dim=1)
        if generation.streamer is not None and streams_first:
            generation.streamer.put(session.faults.fetch(tokens)[0])
        unfinished &= ~generation.criteria(input_ids, all_scores)
        # The step's one wait for an accelerator.
        written, going, tried = session.faults.fetch(tokens, unfinished, generation.were_tried(tokens))
        if generation.streamer is not None and not streams_first:
            generation.streamer.put(written)
        if not going.any():
            return generation.output(input_ids, all_scores, all_logits)
        logits = generation.advance(input_ids, tried, going if drops_rows else None)


def choose(
    session: Session, logits: Tensor, do_sample: bool, whole_scores: bool = False
) -> tuple[Tensor, Tensor]:
    """Each row's next token under the session's processors, and their scores if ``whole_scores``."""
    chosen = _choose(session, logits, do_sample, whole_scores)
    session.faults.settle()
    return chosen


def _choose(session: Session, logits: Tensor, do_sample: bool, whole_scores: bool) -> tuple[Tensor, Tensor]:
    processors, warpers = (session.processors, []) if whole_scores else split_warpers(session.processors)
    if not whole_scores and (count := shortlisting(processors, logits)):
        scores = apply(processors[:-count], session.input_ids, logits)
        return choose_from_shortlist(processors[-count:], warpers, session, scores, do_sample), scores
    if processors and not whole_scores and can_be_lazy(processors[-1], warpers, logits):
        scores = apply(processors[:-1], session.input_ids, logits)
        return choose_lazily(processors[-1], warpers, session, scores, do_sample), scores
    if processors and do_sample and can_narrow(processors[-1], warpers, logits):
        scores = apply(processors[:-1], session.input_ids, logits)
        return sample_narrowly(processors[-1], warpers, session, scores), scores
    scores = apply(processors, session.input_ids, logits)
    if do_sample:
        tokens = sample(warpers, session.input_ids, session.live(scores), session.faults, session.generator)
    else:
        tokens = greedy(apply(warpers, session.input_ids, session.live(scores)), session.faults)
    return session.spread(tokens), scores
