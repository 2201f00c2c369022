"""``steerx demo``."""

from argparse import Namespace

from steerx import demo
from steerx.cli.runtime import quiet_transformers


def run(options: Namespace) -> None:
    with quiet_transformers():
        demo.run(options.model, options.prompt, options.beta, options.tokens, options.seed, options.device)
