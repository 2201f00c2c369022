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
from steerx.cli import console, controls, declare, journal, values
from steerx.cli.outputs import check_output, prepared
from steerx.cli.sampling import optimize, sampling
from steerx.tables import Prompt, read_prompts
from steerx.tables.documents import TABLE_SUFFIXES

MAX_REPORTED = 500  # texts; a page holds an element for each token

SUMMARY = "Write steered text for a prompt or a file of prompts."
EXAMPLES = [
    '--model gpt2 --control happy "The hotel room was"',
    '--model gpt2 --control happy --strength 6 --control formal --strength -20 "Dear Sir,"',
    '--model gpt2 --control unitary/toxic-bert --label toxic --invert "You are such a"',
    "--model gpt2 --control happy --prompts prompts.txt --out results.jsonl",
]


def add_options(parser: ArgumentParser) -> None:
    declare.option(
        parser, "prompt", values.text, "PROMPT", "a text to continue, or a file of prompts", nargs="?"
    )
    declare.prompts(parser, "in place of PROMPT")
    declare.model(parser)
    steering = declare.controls(parser, "may be repeated, to stack them")
    about = "in place of the stored one; give one for all controls or one for each"
    declare.repeated(steering, "--strength", values.number, "X", about)
    about = "a classifier's label, one for all or one for each (default: POSITIVE)"
    declare.repeated(steering, "--label", values.text, "LABEL", about)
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
    log = None
    if options.out and console.is_first():
        check_output(options.out, options, resumes=True)
        log = journal.open_journal(options.out, prompts, _settings(options, sources), options.force)
    done = log.done if log else 0
    if done < len(prompts) or console.is_launched():  # the other ranks wait to hear it
        if done:
            console.note(f"Resuming {options.out} after {done:,} of {len(prompts):,} prompts")
        _generate(options, sources, prompts, log)
    if log:
        summary = {"path": str(log.path), "texts": len(prompts), "new": len(prompts) - done}
        console.show_result(
            options, summary, "{path} holds {texts:,} texts, {new:,} of them new".format(**summary)
        )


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
    """All that the texts depend on. A control counts by its content, since a folder can be fitted again."""
    from steerx._support.storage import control_file
    from steerx.cli.record import digest

    def identity(name: str) -> str:
        file = Path(control_file(name))
        return digest(file) if file.is_file() else place(name)

    def place(name: str) -> str:
        return os.path.realpath(name) if os.path.exists(name) else name

    steering = [(identity(source.name), source.label, source.strength) for source in sources]
    return [place(options.model), options.dtype, steering, options.method, options.invert, sampling(options)]


def _generate(
    options: Namespace, sources: Sequence[controls.Source], prompts: list[Prompt], log: journal.Journal | None
) -> None:
    from transformers import TextStreamer

    from steerx._support import ranks
    from steerx.cli.runtime import loaded

    controls.check_saved(sources)
    controls.warn_of_uncalibrated(sources)
    with loaded(options) as (model, tokenizer, group):
        stack = [controls.load_control(options, source, model, tokenizer) for source in sources]
        start = ranks.gather(log.done if log else 0, group)[0]
        settings = {**sampling(options), "optimize": optimize(options, len(prompts) - start)}
        streams = options.prompt and not (options.json or options.out) and console.is_first()
        if streams:
            # A continuation reads better after its prompt, but a pipe gets the new text alone.
            echoes = sys.stdout.isatty() and not (tokenizer.chat_template and options.chat is None)
            settings["streamer"] = TextStreamer(
                tokenizer,
                skip_prompt=not echoes,
                skip_special_tokens=True,
                clean_up_tokenization_spaces=False,
            )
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


def _row(completion: Any) -> dict[str, Any]:
    return {"prompt": completion.prompt, "text": completion.text, "tokens": len(completion.ids)}


def _printed(completions: Iterable[Any]) -> Iterator[Any]:
    for completion in completions:
        prompt = completion.prompt if isinstance(completion.prompt, str) else completion.prompt[-1]["content"]
        console.show(f"> {prompt}\n{completion.text.strip()}\n")
        yield completion
