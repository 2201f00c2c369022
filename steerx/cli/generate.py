"""``steerx generate``."""

from __future__ import annotations

import os
import re
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import steerx
from steerx._support.terminal import harmless
from steerx.cli import console, controls, declare, journal, values
from steerx.cli.outputs import check_output, prepared
from steerx.cli.sampling import optimize, sampling
from steerx.tables import Prompt, read_prompts
from steerx.tables.documents import TABLE_SUFFIXES

MAX_REPORTED = 500  # texts; a page holds an element for each token

SUMMARY = "Write steered text for a prompt or a file of prompts."
EXAMPLES = [
    '--control happy "The hotel room was"',
    '--model gpt2 --control happy --strength 6 --control formal --strength -20 "Dear Sir,"',
    '--model gpt2 --control unitary/toxic-bert --label toxic --invert "You are such a"',
    "--model gpt2 --control happy --prompts prompts.txt --out results.jsonl",
]


def add_options(parser: ArgumentParser) -> None:
    declare.option(
        parser, "prompt", values.text, "PROMPT", "a text to continue, or a file of prompts", nargs="?"
    )
    declare.prompts(parser, "in place of PROMPT")
    declare.model(parser, optional=True)
    steering = declare.controls(parser, "may be repeated, to stack them")
    about = "in place of the stored one; give one for all controls or one for each"
    declare.repeated(steering, "--strength", values.number, "X", about)
    about = "a classifier's label, one for all or one for each (default: POSITIVE)"
    declare.repeated(steering, "--label", values.text, "LABEL", about)
    declare.conversation(parser)
    declare.sampling(parser, tokens=64)
    output = declare.output(parser, "FILE", "write JSON Lines as the texts come; run again to resume")
    declare.option(
        output, "--report", values.file, "FILE", "write the text as HTML, coloured by the steering"
    )


def run(options: Namespace) -> None:
    sources = controls.find_sources(options, options.label, options.strength)
    prompts = _prompts(options)
    if options.report:
        if options.out:
            options.refuse("--report cannot be combined with --out")
        if len(prompts) > MAX_REPORTED:
            options.refuse(f"--report shows up to {MAX_REPORTED} texts, and there are {len(prompts)} prompts")
        check_output(options.report, options)
    request = None
    if options.out and console.is_first():
        check_output(options.out, options, resumes=True)
        request = journal.run_part([prompts, _settings(options, sources)])
        journal.open_journal(options.out, request, options.force)  # before the model is loaded for nothing
    _generate(options, sources, prompts, request)


def _prompts(options: Namespace) -> list[Prompt]:
    if (options.prompt is None) == (options.prompts is None):
        options.refuse("give either a prompt or --prompts FILE")
    if options.prompt and _names_file(options.prompt):
        options.prompt, options.prompts = None, Path(options.prompt)
    if options.prompt:
        return [options.prompt]
    return read_prompts(options.prompts, options.prompt_column, encoding=options.encoding)


def _names_file(word: str) -> bool:
    """A mistyped name counts too: it should fail, and not be continued as a text."""
    if word.lower().endswith((".txt", *TABLE_SUFFIXES)):
        return os.path.isfile(word) or not re.search(r"\s", word)
    return word == "-" or ("/" in word and os.path.exists(word) and not os.path.isdir(word))


def _settings(options: Namespace, sources: Sequence[controls.Source]) -> list[Any]:
    """What the texts depend on, apart from the models. A control counts by its content, not by its path."""
    steering = [(controls.content_of(source), source.label, source.strength) for source in sources]
    return [steering, options.method, options.invert, sampling(options)]


def _models(model: Any, tokenizer: Any, classifiers: Sequence[Any]) -> list[Any]:
    """The rest of what they depend on."""
    from steerx.hf.identity import exact_identity
    from steerx.scorers.files import digest

    return [exact_identity(model, tokenizer), *(digest(control.value.scorer) for control in classifiers)]


def _generate(
    options: Namespace, sources: Sequence[controls.Source], prompts: list[Prompt], request: str | None
) -> None:
    from steerx._support import ranks
    from steerx.cli.runtime import loaded
    from steerx.cli.streaming import Printer

    controls.check_saved(sources)
    controls.warn_of_uncalibrated(sources)
    with loaded(options) as (model, tokenizer, group):
        stack = [controls.load_control(options, source, model, tokenizer) for source in sources]
        log = None
        if request:
            classifiers = [each for each, source in zip(stack, sources, strict=True) if source.is_classifier]
            run = request + journal.run_part(_models(model, tokenizer, classifiers))
            log = journal.open_journal(options.out, run, options.force)
            if 0 < log.done < len(prompts):
                console.note(f"Resuming {options.out} after {log.done:,} of {len(prompts):,} prompts")
        start = ranks.gather(log.done if log else 0, group)[0]
        if start >= len(prompts):
            if log:
                journal.finish(log)
                _summarise(options, log, len(prompts))
            return
        settings = {**sampling(options), "optimize": optimize(options, model, len(prompts) - start)}
        streams = options.prompt and not (options.json or options.out) and console.is_first()
        if streams:
            # A continuation reads better after its prompt, but a pipe gets the new text alone.
            echoes = sys.stdout.isatty() and not (tokenizer.chat_template and options.chat is None)
            settings["streamer"] = Printer(tokenizer, echoes)
        # Texts that scroll past on a terminal are their own progress bar.
        bar = console.progress(options) and (options.json or options.out or not sys.stdout.isatty())
        completions: Iterable[Any] = steerx.complete(
            model,
            tokenizer,
            prompts,
            stack,
            start=start,
            group=group,
            progress=bool(bar and not streams),
            **settings,
        )
        if log:
            journal.write(log, map(_row, completions))
            _summarise(options, log, len(prompts))
            return
        if not (streams or options.json):
            completions = _printed(completions)
        kept = [completion for completion in completions if options.json or options.report]
        if options.json:
            rows = [*map(_row, kept)]
            console.show_result(options, rows[0] if options.prompt else rows, None)
        if options.report and console.is_first():
            penalty = options.repetition_penalty
            texts = [
                steerx.explain(model, tokenizer, stack, each, repetition_penalty=penalty) for each in kept
            ]
            steerx.report(texts, prepared(options.report))


def _summarise(options: Namespace, log: journal.Journal, texts: int) -> None:
    summary = {"path": str(log.path), "texts": texts, "new": texts - log.done}
    console.show_result(
        options, summary, "{path} holds {texts:,} texts, {new:,} of them new".format(**summary)
    )


def _row(completion: Any) -> dict[str, Any]:
    row = {"prompt": completion.prompt, "text": completion.text, "tokens": len(completion.ids)}
    return {**row, "reasoning": completion.reasoning} if completion.reasoning else row


def _printed(completions: Iterable[Any]) -> Iterator[Any]:
    for completion in completions:
        prompt = completion.prompt if isinstance(completion.prompt, str) else completion.prompt[-1]["content"]
        console.show_written(f"> {harmless(prompt)}\n{completion.text.strip()}\n\n")
        yield completion
