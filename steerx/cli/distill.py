"""``steerx distill``."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from dataclasses import asdict

import steerx
from steerx._support.storage import CONTROL_FILE
from steerx.cli import console, controls, declare, values
from steerx.cli.outputs import check_output, prepared
from steerx.tables import read_prompts

SUMMARY = "Turn SASA, FUDGE, ARGS or RAD into a head, which steers as fast as the plain model writes."
EXAMPLES = [
    "happy --out happy-fast",
    "happy polite --prompts prompts.txt --out both",
    "my-classifier --label POSITIVE --model gpt2 --out glad",
]


def add_options(parser: ArgumentParser) -> None:
    about = "the teacher: a saved control, or a classifier's hub id or folder. Several become one head"
    declare.option(parser, "control", values.text, "DIR", about, nargs="+")
    model = declare.placed_model(parser, optional=True)
    declare.writing(model)
    declare.option(model, "--batch-size", values.count, "N", "texts in one forward", default=32)
    teacher = parser.add_argument_group("teacher")
    declare.repeated(teacher, "--strength", values.number, "X", "one for all, or each (default: its own)")
    declare.repeated(teacher, "--label", values.text, "LABEL", "a classifier's label (default: POSITIVE)")
    declare.classifier_method(teacher)
    training = parser.add_argument_group("training")
    declare.prompts(training, "for the teacher to continue (default: built-in ones)")
    about = "tokens to learn from (default: 18,000, or 3,000 for a classifier)"
    declare.option(training, "--states", values.count, "N", about)
    declare.option(training, "--rank", values.count, "N", "features of the state to read", default=64)
    declare.option(training, "--tokens", values.count, "N", "the length of the teacher's texts", default=32)
    declare.output(parser, "DIR", "the folder for the head", required=True)


def run(options: Namespace) -> None:
    sources = controls.find_sources(options, options.label, options.strength)
    prompts = options.prompts and read_prompts(
        options.prompts, options.prompt_column, encoding=options.encoding
    )
    file = options.out / CONTROL_FILE
    check_output(file, options)

    from steerx.cli.runtime import loaded

    controls.check_saved(sources)
    with loaded(options) as (model, tokenizer, _):
        head = steerx.distill(
            model,
            tokenizer,
            [controls.load_control(options, source, model, tokenizer) for source in sources],
            prompts,
            states=options.states,
            rank=options.rank,
            max_new_tokens=options.tokens,
            chat=options.chat,
            batch_size=options.batch_size,
            seed=options.seed,
            progress=console.progress(options),
        )
        if console.is_first():
            head.save(prepared(file))
    assert head.report is not None
    result = {"path": str(options.out), "strength": head.strength, **asdict(head.report)}
    console.show_result(
        options, result, f"{head.report}\nSaved in {options.out}, at strength {head.strength:.4g}."
    )
