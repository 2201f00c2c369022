"""``steerx demo``."""

from argparse import ArgumentParser, Namespace

from steerx.cli import declare, values

SUMMARY = "Fit a probe on a small model, and print plain and steered text side by side."
EXAMPLES = ["", '--prompt "The garden was" --beta -10']
DEMO_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def add_options(parser: ArgumentParser) -> None:
    declare.option(parser, "--model", values.text, "M", "a hub id or a folder", default=DEMO_MODEL)
    declare.repeated(parser, "--prompt", values.text, "TEXT", "a text to continue; may be repeated")
    declare.option(parser, "--beta", values.number, "X", "below 0 is cheerful", default=10.0)
    declare.option(parser, "--tokens", values.count, "N", "new tokens a text", default=28)
    declare.option(parser, "--seed", int, "N", "for sampling", default=0)
    declare.device(parser)


def run(options: Namespace) -> None:
    from steerx import demo
    from steerx.cli.runtime import quiet_transformers

    with quiet_transformers():
        demo.run(options.model, options.prompt, options.beta, options.tokens, options.seed, options.device)
