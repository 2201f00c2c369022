"""``steerx export``."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from dataclasses import asdict

import steerx
from steerx.cli import console, controls, declare, values
from steerx.exporting.output import check_free

SUMMARY = "Write a vector into a checkpoint, an adapter or a GGUF file, which steers without steerx."
EXAMPLES = [
    "french --out french-model",
    "french formal --strength 1 --strength 0.5 --format adapter --out both",
    "happy --out happy.gguf",
]


def add_options(parser: ArgumentParser) -> None:
    about = "a saved vector, or its hub id. Several are added up"
    declare.option(parser, "control", values.text, "CONTROL", about, nargs="+")
    declare.repeated(parser, "--strength", values.number, "X", "one for all, or each (default: its own)")
    declare.placed_model(parser, optional=True)
    output = declare.output(parser, "DIR", "a new folder, or a file that ends in .gguf", required=True)
    about = "(default: gguf for such a file, else a checkpoint if the model allows it, else an adapter)"
    output.add_argument("--format", choices=("checkpoint", "adapter", "gguf"), help=about)
    declare.flag(output, "--approximate", "accept the nearest form of a projection, or of block 0 in GGUF")
    parser.set_defaults(method=None, invert=False)


def run(options: Namespace) -> None:
    if console.is_launched():
        options.refuse("export runs in one process; split a model with --device-map")
    sources = controls.find_sources(options, [], options.strength, classifiers=False)
    check_free(options.out, options.model, options.force, "--force")

    from steerx.cli.runtime import loaded
    from steerx.hf.loading import load_tokenizer

    controls.check_saved(sources)
    controls.warn_of_uncalibrated(sources)
    with loaded(options) as (model, tokenizer, _):
        vectors = [controls.load_control(options, source, model, tokenizer) for source in sources]
        console.status(options, f"Writing and checking {options.out}")
        result = steerx.export(
            model,
            load_tokenizer(tokenizer.name_or_path),  # as it was published, not as the commands pad with it
            vectors,
            options.out,
            format=options.format,
            approximate=options.approximate,
            force=options.force,
        )
    console.show_result(options, {**asdict(result), "path": str(result.path)}, result)
