"""``steerx gate``."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from pathlib import Path

import steerx
from steerx.cli import console, controls, declare, inspect, values
from steerx.cli.outputs import check_output, prepared
from steerx.tables import read_examples

SUMMARY = "Make a control act only on prompts that are like some examples."
EXAMPLES = [
    "french --data cooking.txt other.txt --out french-cooking",
    "careful --data questions.csv --positive medical --threshold 0.3 --out careful-medical",
    "french --probe topic.safetensors --out french-topic",
]


def add_options(parser: ArgumentParser) -> None:
    declare.option(parser, "control", values.text, "CONTROL", "a saved control, or its hub id", nargs=1)
    declare.model(parser, optional=True)
    data = declare.examples(parser, "the label of the prompts to steer")
    declare.option(data, "--probe", values.path, "FILE", "a saved probe, in place of --data")
    declare.option(data, "--encoding", values.encoding, "NAME", "of the files that are read (default: UTF-8)")
    about = "the probe's probability from which a prompt is steered"
    declare.option(data, "--threshold", values.share, "X", about, default=0.5)
    declare.output(parser, "DIR", "the gated control's folder", required=True)


def run(options: Namespace) -> None:
    if bool(options.data) == bool(options.probe):
        options.refuse("give either --data or --probe")
    data = options.data and read_examples(
        options.data,
        options.positive,
        options.negative,
        text_column=options.text_column,
        label_column=options.label_column,
        encoding=options.encoding,
    )
    source = controls.Source(controls.find_saved(options.control[0]), False, None, None)
    controls.settle_model(options, [source.name])
    if data and data.has_answers:
        raise ValueError("a gate reads prompts alone, but --data holds prompts with answers")

    from steerx._support.storage import CONTROL_FILE
    from steerx.cli.runtime import loaded
    from steerx.gates.prompts import suited

    file = Path(options.out, CONTROL_FILE)
    check_output(file, options)
    controls.check_saved([source])
    probe = options.probe and steerx.Probe.load(options.probe)
    with loaded(options) as (model, tokenizer, _):
        control = steerx.load(source.name, model, tokenizer, allow_transfer=options.allow_transfer)
        if data:
            reading = {"batch_size": options.batch_size, "progress": console.progress(options)}
            probe = steerx.Probe.fit(
                model, tokenizer, data.positives, data.negatives, recipe="topic", **reading
            )
        probe = suited(probe, model, tokenizer, options.allow_transfer)
        if console.is_first():
            control.when(probe, options.threshold).save(prepared(file))
            inspect.show(options, options.out)
