"""The parser. A command is a module with ``SUMMARY``, ``EXAMPLES``, ``add_options`` and ``run``.

Every command's module is imported for ``--help``, so it imports torch only inside its functions.
"""

from __future__ import annotations

import argparse
import re
from collections.abc import Iterable, Sequence
from importlib import import_module
from typing import Any, NoReturn

import steerx
from steerx._support.terminal import harmless

COMMANDS = (
    "demo",
    "fit",
    "distill",
    "gate",
    "generate",
    "chat",
    "serve",
    "sweep",
    "inspect",
    "export",
    "push",
    "info",
)


class _Parser(argparse.ArgumentParser):
    def __init__(self, **settings: Any) -> None:
        super().__init__(formatter_class=argparse.RawDescriptionHelpFormatter, **settings)
        # Before Python 3.14, argparse takes -1e3 and -5,0,5 for options.
        self._negative_number_matcher = re.compile(r"-\.?\d")

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"steerx: error: {harmless(message)} (see {self.prog} --help)\n")


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    """The options. Their ``run(options)`` is the command, and ``refuse(message)`` ends with a usage error."""
    modules = {name: import_module(f"steerx.cli.{name}") for name in COMMANDS}
    parser = _Parser(
        prog="steerx",
        description="Steer what a language model writes.",
        epilog=_examples(f"{name} {module.EXAMPLES[0]}" for name, module in modules.items()),
    )
    parser.add_argument("--version", action="version", version=f"steerx {steerx.__version__}")
    parser.add_argument("--traceback", action="store_true", help="show where an error came from")
    commands = parser.add_subparsers(title="commands", metavar="command", required=True)
    for name, module in modules.items():
        epilog = _examples(f"{name} {example}" for example in module.EXAMPLES)
        child = commands.add_parser(name, help=module.SUMMARY, description=module.SUMMARY, epilog=epilog)
        child.set_defaults(command=name, run=module.run, refuse=child.error)
        module.add_options(child)
    return parser.parse_args(argv)


def _examples(commands: Iterable[str]) -> str:
    return "examples:\n" + "\n".join(f"  steerx {command}".rstrip() for command in commands)
