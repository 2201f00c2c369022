"""The command line. Commands import what they need when they run, so that ``--help`` is instant."""

from __future__ import annotations

import argparse
import math
import platform
import sys
from collections.abc import Callable, Sequence
from importlib import metadata
from typing import NoReturn

DEMO_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"steerx: error: {message} (see {self.prog} --help)\n")


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    options = parser.parse_args(argv)
    try:
        options.run(options)
    except KeyboardInterrupt:
        return 130
    except (OSError, ValueError, TypeError, RuntimeError, ImportError) as error:
        if options.traceback:
            raise
        print("steerx: error:", *str(error).split(), file=sys.stderr)
        return 1
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="steerx", description="Steer what a language model writes.")
    parser.add_argument("--version", action="version", version=f"steerx {_version('steerx')}")
    parser.add_argument("--traceback", action="store_true", help="show where an error came from")
    commands = parser.add_subparsers(title="commands", metavar="command", required=True)

    def command(name: str, run: Callable[[argparse.Namespace], None]) -> argparse.ArgumentParser:
        child = commands.add_parser(name, help=run.__doc__, description=run.__doc__)
        child.set_defaults(run=run)
        return child

    demo = command("demo", _demo)
    demo.add_argument("--model", default=DEMO_MODEL, help="a hub id or a folder (default: %(default)s)")
    demo.add_argument("--prompt", type=_text, action="append", help="a text to continue; may be repeated")
    demo.add_argument("--beta", type=_finite, default=10.0, help="below 0 is cheerful (default: %(default)s)")
    demo.add_argument("--tokens", type=_positive, default=28, help="new tokens a text (default: %(default)s)")
    demo.add_argument("--seed", type=int, default=0, help="for sampling (default: %(default)s)")
    demo.add_argument("--device", help="such as cpu or cuda:1 (default: the best available)")
    command("info", _info)
    return parser


def _demo(options: argparse.Namespace) -> None:
    """Fit a probe on a small model, and print plain and steered text side by side."""
    from steerx import demo

    demo.run(options.model, options.prompt, options.beta, options.tokens, options.seed, options.device)


def _info(options: argparse.Namespace) -> None:
    """Show versions, the back ends that were built, and the one that each device uses."""
    from steerx.ops import build_info

    info = build_info()
    rows = [
        *((name, _version(name)) for name in ("steerx", "torch", "transformers")),
        ("python", f"{platform.python_version()} on {platform.system()} {platform.machine()}"),
        ("built", ", ".join(info["built"]) or "nothing"),
        *(("in use", f"{backend} on {device}") for device, backend in info["in_use"].items()),
        *(("note", note) for note in info["notes"]),
    ]
    for name, value in rows:
        print(f"{name:<14}{value}")


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "(not installed)"


def _text(text: str) -> str:
    if not text.strip():
        raise argparse.ArgumentTypeError("must not be blank")
    return text


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number from 1 up, got {text!r}")
    return int(text)


def _finite(text: str) -> float:
    try:
        if math.isfinite(float(text)):
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"must be a finite number, got {text!r}")
