"""From examples to the control with the most effect whose answers are still sound."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, get_args

from steerx._support.arguments import check_choice
from steerx._support.progress import progress_bar
from steerx.controls import Control
from steerx.fitting import contenders
from steerx.fitting.choice import Choice, WeakControlWarning
from steerx.fitting.contest import Contest
from steerx.fitting.prompts import open_prompts
from steerx.fitting.survey import survey
from steerx.fitting.trials import Examiner
from steerx.hf.structure import text_stack
from steerx.sae import SAE
from steerx.saelogits import EntailmentJudge
from steerx.saelogits.checks import steered_block
from steerx.saelogits.judging import Judge, judge_options
from steerx.text import Prompt, TemplateOptions

Method = Literal["diffmean", "trained", "sasa", "sae"]


def fit(
    model: Any, tokenizer: Any, positives: Iterable[Prompt], negatives: Iterable[Prompt], **options: Any
) -> Control:
    """The control that best makes the model write like ``positives`` and unlike ``negatives``.

    It tries methods, blocks and strengths, and keeps the one with the most effect whose answers are still
    relevant, fluent and right, and no more often refusals, and which still declines harmful requests. If
    there is none, it gives the nearest with a `WeakControlWarning`.
    ``options`` are those of `choose`, which also gives the figures.
    """
    choice = choose(model, tokenizer, positives, negatives, **options)
    if not choice.worked:
        warnings.warn(f"{choice.verdict} steerx.choose shows the figures", WeakControlWarning, stacklevel=2)
    return choice.control


def choose(
    model: Any,
    tokenizer: Any,
    positives: Iterable[Prompt],
    negatives: Iterable[Prompt],
    *,
    prompts: str | Iterable[Prompt] | None = None,
    trial_prompts: Sequence[Prompt] | None = None,
    methods: Iterable[Method] | None = None,
    sae: SAE | None = None,
    concept: str | None = None,
    judge: Judge | None = None,
    exclude: Iterable[str] = (),
    allow_transfer: bool = False,
    chat: bool | None = None,
    system: str | None = None,
    template_options: TemplateOptions = None,
    max_examples: int | None = None,
    max_new_tokens: int = 40,
    batch_size: int = 32,
    seed: int = 0,
    progress: bool | None = None,
    on_stage: Callable[[str], object] = lambda stage: None,
    group: Any = None,
) -> Choice:
    """`fit`, with its evidence. Print the result to see it; ``.control`` is the control.

    Args:
        positives, negatives: texts, or conversations. A chat model reads a text as its own answer.
        prompts: what the texts answer: one for each pair, or one for all.
        trial_prompts: prompts like those that the control will meet. Built-in ones make up the number.
        methods: which of "diffmean", "trained" (chat models only), "sasa" and "sae" may win. By default all.
        sae, concept: with these SAELogits competes. `sae_logits` describes them and the next three.
        chat, system, template_options: as for `complete`. By default a reasoning model is told not to think.
        max_new_tokens: the length of the answers that are judged.
        on_stage: called with a few words as each stage begins.
        group: ranks that share the reading of the examples. Each of them runs every trial.
    """
    examiner = Examiner.make(
        model, tokenizer, chat, system, template_options, max_new_tokens, batch_size, seed
    )
    allowed = _methods(methods, examiner.chat, sae, concept)
    examples = examiner.examples(positives, negatives, prompts, max_examples, progress, group)
    asked = examiner.pool(trial_prompts, open_prompts(examiner.chat))
    if "sae" in allowed:  # its faults are found before the long work
        assert sae is not None and concept is not None
        steered_block(model, sae, allow_transfer)
        judge = EntailmentJudge(device=text_stack(model).device) if judge is None else judge
        exclude = judge_options(judge, concept, exclude).get("exclude", ())

    on_stage("Reading the examples")
    found = survey(model, tokenizer, examples, with_probe="sasa" in allowed and not examiner.chat)
    examiner.rate = found.rate
    rivals = []
    if "sae" in allowed:
        on_stage("Choosing the SAE's latents")
        arguments: Any = sae, concept, judge, exclude, allow_transfer
        rivals += contenders.sae_vectors(model, tokenizer, found, examples, *arguments)

    with progress_bar("Trying", None, progress) as bar:
        examiner.on_text = bar.update
        return Contest(examiner, examples, found, asked, allowed, on_stage).run(rivals)


def _methods(methods: Iterable[Method] | None, chat: bool, sae: SAE | None, concept: str | None) -> set[str]:
    if (sae is None) != (concept is None):
        raise ValueError('sae and concept go together: name what the latents should mean, as concept="joy"')
    lacking = {
        "trained": None if chat else "a chat model",
        "sae": "sae= and concept=" if sae is None else None,
    }
    if methods is None:
        return {method for method in get_args(Method) if not lacking.get(method)}
    listed = [methods] if isinstance(methods, str) else list(methods)
    if not listed:
        raise ValueError("methods must name at least one method")
    for method in listed:
        check_choice("methods", method, Method)
        if lacking.get(method):
            raise ValueError(f"methods: {method!r} needs {lacking[method]}")
    return set(listed)
