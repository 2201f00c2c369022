"""``steerx demo``."""

from argparse import ArgumentParser, Namespace

from steerx.cli import declare, values

SUMMARY = "Steer a small chat model two ways, and print plain and steered text side by side."
EXAMPLES = ["", '--prompt "The garden was" --question "What is autumn like?" --beta -10']
DEMO_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def add_options(parser: ArgumentParser) -> None:
    declare.option(parser, "--model", values.text, "M", "a hub id or a folder", default=DEMO_MODEL)
    declare.repeated(parser, "--prompt", values.text, "TEXT", "a text to continue; may be repeated")
    declare.repeated(parser, "--question", values.text, "TEXT", "for a chat model; may be repeated")
    about = "SASA's strength, which the vector's follows; below 0 is cheerful"
    declare.option(parser, "--beta", values.number, "X", about, default=10.0)
    declare.option(parser, "--tokens", values.count, "N", "new tokens a text", default=28)
    declare.option(parser, "--seed", int, "N", "for sampling", default=0)
    declare.device(parser)


def run(options: Namespace) -> None:
    from steerx import demo
    from steerx.cli.runtime import quiet_transformers

    with quiet_transformers():
        demo.run(
            options.model,
            options.prompt,
            options.question,
            options.beta,
            options.tokens,
            options.seed,
            options.device,
        )
