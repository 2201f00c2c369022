"""Stage 1: the residual states of labelled texts, at the SAE's layer."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from torch import Tensor

from steerx._support.arguments import check_choice, check_tokenizer
from steerx.examples.encoding import Examples, PromptFormat
from steerx.examples.reading import Batch, Reading
from steerx.probe.fitting import fitting_pass
from steerx.probe.probe import Pooling
from steerx.sae import SAE
from steerx.saelogits.checks import check_sae
from steerx.text import Prompt, TemplateOptions, tokens_of


def extract(
    model: Any,
    tokenizer: Any,
    sae: SAE,
    positives: Iterable[Prompt],
    negatives: Iterable[Prompt],
    **options: Any,
) -> Iterator[tuple[Tensor, Tensor]]:
    """Batches of positive states ``[P, H]`` and negative states ``[N, H]``; either may be empty.

    The forward stops at the SAE's layer. ``options`` are ``positions`` ("all" for every token after the
    prompt, or "last" for each text's last), ``allow_transfer``, and `steerx.Probe.fit`'s ``prompts``,
    ``system``, ``template_options``, ``prompt_format``, ``max_examples``, ``max_length``, ``batch_size`` and
    ``progress``.
    """
    return map(by_class, sae_pass(model, tokenizer, sae, positives, negatives, None, **options).batches())


def sae_pass(
    model: Any,
    tokenizer: Any,
    sae: SAE,
    positives: Iterable[Prompt],
    negatives: Iterable[Prompt],
    group: Any,
    *,
    positions: Pooling = "all",
    prompts: str | Iterable[Prompt] | None = None,
    system: str | None = None,
    template_options: TemplateOptions = None,
    prompt_format: PromptFormat = "raw",
    max_examples: int | None = None,
    max_length: int = 1024,
    batch_size: int = 16,
    progress: bool | None = None,
    allow_transfer: bool = False,
) -> Reading:
    """The pass behind `extract`, checked but not begun."""
    check_sae(sae)
    check_tokenizer(tokenizer)
    check_choice("positions", positions, Pooling)
    sae.check_model(model, allow_transfer)
    examples = Examples(
        positives,
        negatives,
        prompts,
        prompt_format,
        max_examples,
        max_length,
        batch_size,
        progress,
        group,
        system,
        template_options,
    )
    if sae.prepend_bos:
        # As the SAE saw texts in training. It also keeps their first word off position 0, never read.
        examples = replace(examples, bos=missing_bos(tokenizer))
    return fitting_pass(model, tokenizer, examples, [sae.site], positions == "all")


def by_class(batch: Batch) -> tuple[Tensor, Tensor]:
    positive, negative = (batch.select(label)[1][0] for label in range(2))
    return positive, negative


def missing_bos(tokenizer: Any) -> str:
    """The BOS token, if the tokenizer has one but does not add it, as GPT-2's. Otherwise ""."""
    bos = tokenizer.bos_token
    return bos if bos and tokens_of(tokenizer).encode_raw(["a"])[0][0] != tokenizer.bos_token_id else ""
