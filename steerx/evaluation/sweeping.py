"""What a control gains and costs at each of several strengths."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from statistics import fmean
from typing import Any, NamedTuple

import torch
from torch import Tensor

from steerx._support.arguments import check_count, checked_number
from steerx._support.limits import MAX_STRENGTHS, MAX_TEXTS, check_limit
from steerx._support.progress import progress_bar
from steerx.controls.control import Control, check_control, single_strength
from steerx.evaluation.answering import RELEVANT, is_refusal, other_prompts, relevance, repetition
from steerx.evaluation.blocks import AtBlock
from steerx.evaluation.calibration import shortened
from steerx.evaluation.completion import Completion, Writer, in_order
from steerx.evaluation.divergence import (
    KeptLogits,
    reread,
    reread_against,
    roll_out,
    sole_guidance,
    spot_kl,
    tracing,
)
from steerx.evaluation.results import Interval, Sample, Sweep, SweepRow
from steerx.evaluation.statistics import mean_interval
from steerx.hf.parallel import check_replicas
from steerx.hf.structure import text_stack
from steerx.scorers import Scorer
from steerx.scorers.scorer import POSITIVE
from steerx.text import TemplateOptions
from steerx.text.prompts import Encoded, Prompt, encode_prompts, listed_prompts
from steerx.vectors.fitting import Layers, resolve_layers

_MULTIPLES = (0.0, 0.5, 1.0, 1.5, 2.0)
_WARM_UP_TOKENS = 2


def sweep(
    model: Any,
    tokenizer: Any,
    control: Control,
    prompts: Iterable[Prompt],
    strengths: Iterable[float] | None = None,
    scorer: Any = None,
    *,
    blocks: Layers = None,
    label: str | int | None = None,
    reference: str | None = None,
    include_prompt: bool = False,
    samples: int = 1,
    kl_tokens: int = 64,
    max_new_tokens: int = 32,
    chat: bool | None = None,
    system: str | None = None,
    template_options: TemplateOptions = None,
    batch_size: int = 16,
    seed: int = 0,
    group: Any = None,
    progress: bool | None = None,
    **generation: Any,
) -> Sweep:
    """Answer the prompts at each strength, from the same seed, and measure the texts.

    Args:
        strengths: by default 0 to 2 times the control's own. 0 is the plain model.
        scorer, label: what gives the attribute's score; see `Scorer`. The default label is "POSITIVE".
        blocks: a block, several, or "all". Every strength is tried at each of them alone. A vector with
            directions for several blocks uses that block's own; one with a single direction is moved.
        reference: an instruction. The plain model, given it, makes one more row.
        include_prompt: score the prompt and the new text together.
        samples: texts for each prompt.
        kl_tokens: FUDGE and RAD write without scoring every candidate, but KL needs them all. So theirs
            is measured at about this many tokens a row.

    The other arguments are those of `complete`.
    """
    check_control(control)
    if strengths is None:
        if not single_strength(control):
            raise ValueError("strengths are needed, because the control's own is 0")
        strengths = [multiple * single_strength(control) for multiple in _MULTIPLES]
    if not isinstance(strengths, Iterable):
        raise TypeError(f"strengths must be a list of numbers, got {strengths!r}")
    strengths = [checked_number("strengths", strength) for strength in islice(strengths, MAX_STRENGTHS + 1)]
    if not 0 < len(strengths) <= MAX_STRENGTHS:
        raise ValueError(f"strengths must hold at least one number, and at most {MAX_STRENGTHS:,}")
    check_count("samples", samples, 1)
    check_count("kl_tokens", kl_tokens, 1)
    prompts = listed_prompts(prompts)
    writer = Writer(model, tokenizer, max_new_tokens, batch_size, seed, generation)
    check_limit("prompts times samples", len(prompts) * samples, MAX_TEXTS)
    check_replicas(model, group)

    def batches(instruction: str | None) -> list[Sequence[Encoded]]:
        return writer.batches(
            encode_prompts(
                model,
                tokenizer,
                prompts,
                chat,
                max_new_tokens,
                instruction,
                system=system,
                template_options=template_options,
            )
            * samples
        )

    plain, prompted = batches(None), None if reference is None else batches(reference)
    variants: dict[int | None, Control] = {None: control}
    if blocks is not None:
        variants = {block: AtBlock(control, block) for block in resolve_layers(model, blocks, "blocks")}
    for variant in variants.values():  # refuses another model's control before the plain row
        writer.attach(variant.with_strength(1), plain[0])
    settings: list[tuple[int | None, float]] = [(None, 0.0)] if blocks is not None and 0 in strengths else []
    settings += [(block, s + 0.0) for block in variants for s in strengths if s or blocks is None]
    score = _scoring(model, scorer, label, include_prompt)
    others = other_prompts([prompt for batch in plain for prompt in batch])
    texts = len(prompts) * samples
    stride = math.ceil(texts * max_new_tokens / kl_tokens)

    def row(block: int | None, strength: float | None, measure: Callable[[int], _Measured]) -> SweepRow:
        def judged(index: int) -> list[_Text]:
            found = measure(index)
            elsewhere = [others[prompt.ids] for prompt in plain[index]] if others else None
            return _texts(model, found, elsewhere, score)

        found = []
        for batch in in_order(judged, range(len(plain)), group):
            found += batch
            bar.update(len(batch))
        return _summary(block, strength, found, len(prompts))

    def steered(block: int | None, strength: float, index: int) -> _Measured:
        scaled = variants[block].with_strength(strength) if strength else None
        return _measure(writer, scaled, plain[index], index, stride)

    def instructed(index: int) -> _Measured:
        assert prompted is not None
        written, seconds = _timed(writer.write, None, prompted[index], index)
        return _Measured(written, seconds, *reread(model, written, plain_prompts=plain[index]))

    with progress_bar("Sweeping", texts * (len(settings) + (prompted is not None)), progress) as bar:
        # The first call loads weights, chooses kernels and tries the cache, which no row should be timed for.
        block, strength = max(settings, key=lambda setting: abs(setting[1]))
        warm_up = shortened(writer, _WARM_UP_TOKENS)
        warm_up.answer(
            tracing(writer.attach(variants.get(block, control).with_strength(strength), plain[0])),
            plain[0],
            0,
        )
        rows = tuple(row(*setting, partial(steered, *setting)) for setting in settings)
        return Sweep(rows, None if prompted is None else row(None, None, instructed))


class _Measured(NamedTuple):
    texts: list[Completion]
    seconds: float  # that writing them took
    surprisal: Tensor  # [N, T]
    kl: Tensor


@dataclass(frozen=True)
class _Text:
    sample: Sample
    ids: tuple[int, ...]
    surprisal: float
    kl: list[float]
    seconds: float


_Scoring = Callable[[Sequence[Completion]], Sequence[float | None]]


def _scoring(model: Any, source: Any, label: str | int | None, include_prompt: bool) -> _Scoring:
    if label is not None and (source is None or isinstance(source, Scorer)):
        raise ValueError("label needs a scorer that is not a Scorer, which has its own")
    if source is None:
        return lambda texts: [None] * len(texts)
    if not isinstance(source, Scorer):
        source = Scorer(source, POSITIVE if label is None else label, device=text_stack(model).device)

    def score(texts: Sequence[Completion]) -> list[float]:
        scores = source([_with_prompt(text) if include_prompt else text.text for text in texts])
        if not scores.isfinite().all():
            raise ValueError(
                f"scorer gave NaN or infinity for {texts[int(scores.isfinite().byte().argmin())].text!r}"
            )
        return list(scores.tolist())

    return score


def _with_prompt(text: Completion) -> str:
    if isinstance(text.prompt, str):
        return text.prompt + text.text
    return "\n".join([*(message["content"] for message in text.prompt), text.text])


def _measure(
    writer: Writer, control: Control | None, batch: Sequence[Encoded], index: int, stride: int
) -> _Measured:
    call = tracing(writer.attach(control, batch))
    guidance = sole_guidance(call)
    if control is None or guidance is None:
        kept = KeptLogits()
        if control is not None and kept.suits(writer, call, batch):
            call.process(kept)
        texts, seconds = _timed(writer.answer, call, batch, index)
        if kept.steps:
            return _Measured(texts, seconds, *reread_against(writer.model, texts, kept.steps))
        return _Measured(texts, seconds, *reread(writer.model, texts, control))
    lazy = stride > 1 and guidance.mask_non_candidates and getattr(guidance.value, "bounds", None)
    if lazy or guidance.shortlist:  # a trace would have every candidate scored
        texts, seconds = _timed(writer.answer, call, batch, index)
        # Each text starts at another offset, so that every position is measured equally often.
        offsets = (
            (index * writer.batch_size + torch.arange(len(batch), device="cpu")) * 0.6180339887 % 1 * stride
        )
        spots = (torch.arange(writer.max_new_tokens, device="cpu") - offsets.long()[:, None]) % stride == 0
        kl = spot_kl(writer.model, guidance, texts, spots)
    else:
        rollout, seconds = _timed(roll_out, writer, control, batch, index)
        texts, kl = rollout.completions, rollout.kl(single_strength(control))
    return _Measured(texts, seconds, reread(writer.model, texts)[0], kl)


def _timed(function: Callable[..., Any], *arguments: Any) -> tuple[Any, float]:
    start = time.perf_counter()
    return function(*arguments), time.perf_counter() - start


def _texts(
    model: Any, found: _Measured, others: Sequence[tuple[int, ...]] | None, score: _Scoring
) -> list[_Text]:
    texts, seconds, surprisal, kl = found
    gains = [None] * len(texts) if others is None else relevance(model, texts, surprisal, others).tolist()
    return [
        _Text(
            Sample(text.prompt, text.text, value, gain, is_refusal(text.text)),
            text.ids,
            float(surprisal[row].nansum()),
            kl[row][~kl[row].isnan()].tolist(),
            seconds / len(texts),
        )
        for row, (text, value, gain) in enumerate(zip(texts, score(texts), gains, strict=True))
    ]


def _summary(block: int | None, strength: float | None, texts: Sequence[_Text], prompts: int) -> SweepRow:
    # Texts of one prompt are not independent, so intervals count prompts, unless there is only one.
    units = [texts[at::prompts] for at in range(prompts)] if prompts > 1 else [[text] for text in texts]

    def estimate(value: Callable[[_Text], Any], size: Callable[[_Text], int]) -> tuple[float, float, float]:
        return mean_interval(
            [sum(map(value, unit)) for unit in units], [sum(map(size, unit)) for unit in units]
        )

    def interval(low: float, high: float) -> Interval | None:
        return (low, high) if len(units) > 1 else None

    score = score_interval = None
    scores = [text.sample.score for text in texts if text.sample.score is not None]
    if scores:
        score, low, high = estimate(lambda text: text.sample.score, lambda text: 1)
        if min(scores) >= 0 and max(scores) <= 1:
            low, high = max(low, 0.0), min(high, 1.0)
        score_interval = interval(low, high)
    surprisal = estimate(lambda text: text.surprisal, lambda text: len(text.ids))
    perplexity, *ends = (math.exp(min(nats, 700)) for nats in surprisal)
    gains = [text.sample.relevance for text in texts if text.sample.relevance is not None]
    return SweepRow(
        strength,
        score,
        score_interval,
        perplexity,
        interval(*ends),
        fmean([kl for text in texts for kl in text.kl] or [0.0]),
        fmean(repetition(text.ids) for text in texts),
        sum(len(text.ids) for text in texts) / sum(text.seconds for text in texts),
        tuple(text.sample for text in texts),
        fmean(gain >= RELEVANT for gain in gains) if gains else None,
        fmean(text.sample.is_refusal for text in texts),
        block,
    )
