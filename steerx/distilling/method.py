"""`steerx.distill`."""

from __future__ import annotations

import random
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import count, cycle, islice
from typing import Any

import torch

from steerx._support.arguments import check_count, check_tokenizer
from steerx._support.progress import progress_bar
from steerx.distilling.collecting import Lessons, Recorder
from steerx.distilling.comparing import compare
from steerx.distilling.teacher import Teacher
from steerx.distilling.training import train
from steerx.evaluation.completion import Writer
from steerx.fitting.prompts import open_prompts
from steerx.heads.processor import ValueHead
from steerx.heads.report import Report
from steerx.hf.structure import text_stack
from steerx.lens.unembedding import unembedding_matrix
from steerx.text import TemplateOptions
from steerx.text.prompts import Encoded, Prompt, encode_prompts

_DRAWS = 6  # candidates a state
# How many candidates the teacher values by default. One costs a text's forward or a token's.
_TEXT_BUDGET, _TOKEN_BUDGET = 18_000, 108_000
_HELD_OUT = 8  # one in so many prompts, and of the teacher's work
_MAX_STATES, _MAX_RANK = 10_000_000, 4096


def distill(
    model: Any,
    tokenizer: Any,
    processor: Any,
    prompts: Iterable[Prompt] | None = None,
    *,
    states: int | None = None,
    rank: int = 64,
    max_new_tokens: int = 32,
    chat: bool | None = None,
    system: str | None = None,
    template_options: TemplateOptions = None,
    batch_size: int = 32,
    seed: int = 0,
    progress: bool | None = None,
) -> ValueHead:
    """A head that imitates ``processor`` at the price of plain generation. Its ``report`` says how well.

    The head has a lone teacher's beta, and 1 for a list. At that strength it has the teacher's KL a token.
    It only shifts the likeliest tokens: it cannot enforce a ban or a grammar, so keep those as processors.

    Args:
        processor: any logits processor, or a list of them.
        prompts: what the teacher continues; by default, built-in ones. An eighth of them is held out.
        states: how many of the teacher's tokens to learn from. More give a better head, and each takes as
            much memory as one hidden state. By default 18,000, or 3,000 if a scorer reads whole texts;
            fewer if the teacher's normalisation needs every candidate.
        rank: how many features of the state the head reads.
        max_new_tokens: the length of the teacher's texts.
        seed: with ``batch_size`` it fixes the head.

    The other arguments are those of `complete`.
    """
    teacher, stack = Teacher.of(processor), text_stack(model)
    draws = _DRAWS if teacher.is_pointwise and teacher.width > _DRAWS else None
    width = int(min(teacher.width, stack.vocabulary))
    if states is None:
        states = max(
            1000, (_TEXT_BUDGET if teacher.reads_text else _TOKEN_BUDGET) // (draws or max(width, _DRAWS))
        )
    check_count("states", states, 1, _MAX_STATES)
    check_count("rank", rank, 1, _MAX_RANK)
    check_count("seed", seed, 0, 2**63)
    check_tokenizer(tokenizer)
    writer = Writer(model, tokenizer, max_new_tokens, batch_size, seed, {"do_sample": False})
    if prompts is None:
        prompts = open_prompts(bool(tokenizer.chat_template) if chat is None else chat)
    encoded = encode_prompts(
        model, tokenizer, prompts, chat, max_new_tokens, system=system, template_options=template_options
    )
    random.Random(seed).shuffle(encoded)
    spared = len(encoded) // _HELD_OUT  # with very few prompts, only the texts differ
    unembedding, generator = unembedding_matrix(stack)(), torch.Generator(stack.device).manual_seed(seed)

    with torch.inference_mode(False), torch.autocast(unembedding.device.type, enabled=False):
        checked = max(min(states, 256), states * (draws or width) // width // _HELD_OUT)
        with progress_bar("Asking the teacher", states + checked, progress) as bar:
            bar.unit = "token"
            held_out = _collect(
                writer, Recorder(teacher, None, generator), encoded[:spared] or encoded, checked, bar
            )
            if held_out.shifts.abs().max() < 1e-3:
                raise ValueError(
                    "processor changes no token's probability on these prompts, so it teaches nothing"
                )
            lessons = _collect(writer, Recorder(teacher, draws, generator), encoded[spared:], states, bar)
        with torch.enable_grad():
            head = train(lessons, unembedding, teacher.rule, rank, seed, progress)
        found = compare(head, held_out, unembedding)

    scale = found.scale / teacher.strength
    head = replace(head, table=head.table * scale, weight=head.weight * scale, up=head.up * scale)
    report = Report(
        str(teacher), len(lessons), len(held_out), found.kept, found.teacher_kl, found.remaining_kl
    )
    if report.kept < 0.5:
        warnings.warn(
            f"the head keeps only {report.kept:.0%} of its teacher's gain; more states may help", stacklevel=2
        )
    return ValueHead(model, head, teacher.strength, report=report)


def _collect(
    writer: Writer, recorder: Recorder, prompts: Sequence[Encoded], states: int, bar: Any
) -> Lessons:
    """Write texts, going round the prompts, until there are that many lessons."""
    source, done = cycle(prompts), 0
    for index in count():
        texts = min(writer.batch_size, -((done - states) // writer.max_new_tokens))
        writer.write(recorder, [*islice(source, texts)], index)
        before, done = done, min(states, sum(map(len, recorder.lessons)))
        bar.update(done - before)
        if done == states:
            break
    return Lessons.joined(recorder.lessons)[:states]
