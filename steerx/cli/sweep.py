"""``steerx sweep``."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from dataclasses import replace

import steerx
from steerx._support.folders import short_name
from steerx.cli import console, controls, declare, values
from steerx.cli.outputs import check_output, prepared
from steerx.cli.sampling import optimize, sampling
from steerx.tables import read_prompts

SUMMARY = "Measure a control's effect, and its cost in relevance and fluency, at several strengths."
EXAMPLES = ["--model gpt2 --control happy --prompts prompts.txt --scorer my-classifier --out r.html"]


def add_options(parser: ArgumentParser) -> None:
    declare.prompts(parser, "to continue at each strength", required=True)
    declare.model(parser, optional=True)
    steering = declare.controls(parser, "one", required=True)
    about = "(default: 0, 0.5, 1, 1.5 and 2 times the control's own)"
    declare.option(steering, "--strengths", values.numbers, "X,X", about, nargs="+", action="extend")
    declare.option(steering, "--blocks", values.layers, "B,B", "try a vector at each of these alone, or all")
    declare.option(
        steering, "--control-label", values.text, "LABEL", "a classifier control's (default: --label)"
    )
    scoring = parser.add_argument_group("scoring")
    declare.option(
        scoring, "--scorer", values.text, "S", "a classifier's hub id or folder, which rates the texts"
    )
    declare.option(scoring, "--label", values.text, "LABEL", "the scorer's label (default: POSITIVE)")
    declare.flag(scoring, "--include-prompt", "rate the prompt with its continuation")
    declare.option(
        scoring, "--reference", values.text, "TEXT", "also measure the plain model with this instruction"
    )
    declare.option(scoring, "--samples", values.count, "N", "texts a prompt", default=1)
    declare.conversation(parser)
    declare.sampling(parser, tokens=32)
    declare.output(parser, "FILE", "the HTML report")


def run(options: Namespace) -> None:
    if len(options.control) > 1:
        options.refuse("a sweep takes one --control")
    (source,) = controls.find_sources(options, [options.control_label] if options.control_label else [])
    source = replace(source, label=source.label or options.label)
    if options.scorer and not controls.names_classifier("--scorer", options.scorer, expected=True):
        raise ValueError(f"--scorer {options.scorer} is not a classifier's folder: it has no config.json")
    if options.label and not (options.scorer or source.is_classifier):
        options.refuse("--label needs a --scorer")
    prompts = read_prompts(options.prompts, options.prompt_column, encoding=options.encoding)
    if options.out:
        check_output(options.out, options)

    from steerx.cli.runtime import loaded

    controls.check_saved([source])
    with loaded(options) as (model, tokenizer, group):
        result = steerx.sweep(
            model,
            tokenizer,
            controls.load_control(options, source, model, tokenizer),
            prompts,
            options.strengths and [strength for several in options.strengths for strength in several],
            options.scorer and controls.load_scorer(options.scorer, options.label, model),
            blocks=options.blocks,
            reference=options.reference,
            include_prompt=options.include_prompt,
            samples=options.samples,
            group=group,
            progress=console.progress(options),
            optimize=optimize(options, model, len(prompts) * options.samples),
            **sampling(options),
        )
    try:  # neither a closed pipe nor a full disk loses both
        console.show_result(options, result.to_dict(), result)
    finally:
        if options.out and console.is_first():
            title = f"{short_name(options.control[0])} on {short_name(options.model)}"
            steerx.report(result, prepared(options.out), title=title)
