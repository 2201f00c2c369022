"""The commands and their options."""

from __future__ import annotations

import argparse
import re
from collections.abc import Sequence
from typing import Any, NoReturn

from steerx.cli import values
from steerx.cli.info import version

DEMO_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

_EXAMPLES = {
    "demo": ["", '--prompt "The garden was" --beta -10'],
    "fit": [
        "--model gpt2 --data reviews.csv --positive happy --out happy",
        "--model gpt2 --data glad.txt glum.txt --method diffmean --out glad",
        "--model gpt2 --data emotions.jsonl --positive joy --sae my-sae --concept joy --out joy",
    ],
    "generate": [
        '--model gpt2 --control happy "The hotel room was"',
        '--model gpt2 --control happy --strength 6 --control formal --strength -20 "Dear Sir,"',
        '--model gpt2 --control unitary/toxic-bert --label toxic --invert "You are such a"',
        "--model gpt2 --control happy --prompts prompts.txt --out results.jsonl",
    ],
    "sweep": ["--model gpt2 --control happy --prompts prompts.txt --scorer my-classifier --out r.html"],
    "inspect": ["happy", "joy --json"],
    "info": [""],
}


class _Parser(argparse.ArgumentParser):
    def __init__(self, **settings: Any) -> None:
        super().__init__(formatter_class=argparse.RawDescriptionHelpFormatter, **settings)
        # Before Python 3.14, argparse takes -1e3 and -5,0,5 for options.
        self._negative_number_matcher = re.compile(r"-\.?\d")

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"steerx: error: {message} (see {self.prog} --help)\n")


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    """The options. Their ``refuse(message)`` ends the program with a usage error."""
    parser = _Parser(
        prog="steerx",
        description="Steer what a language model writes.",
        epilog=_examples(f"{name} {examples[0]}" for name, examples in _EXAMPLES.items()),
    )
    parser.add_argument("--version", action="version", version=f"steerx {version('steerx')}")
    parser.add_argument("--traceback", action="store_true", help="show where an error came from")
    commands = parser.add_subparsers(title="commands", metavar="command", required=True)
    for add_options, name, summary in (
        (_demo, "demo", "Fit a probe on a small model, and print plain and steered text side by side."),
        (_fit, "fit", "Make a control from examples, and calibrate its strength."),
        (_generate, "generate", "Write steered text for a prompt or a file of prompts."),
        (_sweep, "sweep", "Measure a control's effect and its cost in fluency at several strengths."),
        (_inspect, "inspect", "Show what a saved control holds."),
        (_json, "info", "Show versions, the back ends that were built, and the one that each device uses."),
    ):
        epilog = _examples(f"{name} {example}" for example in _EXAMPLES[name])
        child = commands.add_parser(name, help=summary, description=summary, epilog=epilog)
        child.set_defaults(command=name, refuse=child.error)
        add_options(child)
    return parser.parse_args(argv)


def _examples(commands: Any) -> str:
    return "examples:\n" + "\n".join(f"  steerx {command}".rstrip() for command in commands)


def _option(group: Any, name: str, kind: Any, metavar: str, help: str, **more: Any) -> None:
    default = " (default: %(default)s)" if more.get("default") not in (None, []) else ""
    group.add_argument(name, type=kind, metavar=metavar, help=help + default, **more)


def _repeated(group: Any, name: str, kind: Any, metavar: str, help: str, **more: Any) -> None:
    _option(group, name, kind, metavar, help, action="append", default=[], **more)


def _flag(group: Any, name: str, help: str) -> None:
    group.add_argument(name, action="store_true", help=help)


def _demo(parser: _Parser) -> None:
    _option(parser, "--model", values.text, "M", "a hub id or a folder", default=DEMO_MODEL)
    _repeated(parser, "--prompt", values.text, "TEXT", "a text to continue; may be repeated")
    _option(parser, "--beta", values.number, "X", "below 0 is cheerful", default=10.0)
    _option(parser, "--tokens", values.count, "N", "new tokens a text", default=28)
    _option(parser, "--seed", int, "N", "for sampling", default=0)
    _device(parser)


def _fit(parser: _Parser) -> None:
    _model(parser)
    data = parser.add_argument_group("data")
    about = (
        "CSV, TSV or JSON Lines with the columns text and label, or prompt, positive and negative; or two "
        "text files, the positives and then the negatives"
    )
    _option(data, "--data", values.path, "FILE", about, nargs="+", action="extend", required=True)
    _option(data, "--positive", values.text, "LABEL", "the label to steer toward")
    _repeated(data, "--negative", values.text, "LABEL", "may be repeated (default: every other label)")
    _option(data, "--text-column", values.text, "NAME", "the texts' column", default="text")
    _option(data, "--label-column", values.text, "NAME", "the labels' column", default="label")
    method = parser.add_argument_group("method")
    method.add_argument(
        "--method", choices=("probe", "diffmean", "sae"), help="(default: probe, or sae with --sae)"
    )
    _option(method, "--layers", values.layers, "L,L", "diffmean's blocks, or all (default: the middle one)")
    _option(method, "--sae", values.text, "S", "an SAE's folder or hub id")
    _option(method, "--concept", values.text, "C", "a word or phrase for what the SAE's latents should mean")
    _repeated(method, "--exclude", values.text, "TOPIC", "drop this topic's latents; may be repeated")
    about = "the entailment model that picks the latents (default: facebook/bart-large-mnli)"
    _option(method, "--judge", values.text, "M", about)
    strength = parser.add_argument_group("calibration")
    _option(strength, "--kl", values.above_zero, "X", "the KL a token from the plain model", default=0.3)
    _prompts(strength, "to calibrate on (default: the examples' prompts, or neutral ones)")
    _output(parser, "DIR", "the control's folder", required=True)


def _generate(parser: _Parser) -> None:
    _option(parser, "prompt", values.text, "PROMPT", "a text to continue, or a file of prompts", nargs="?")
    _prompts(parser, "in place of PROMPT")
    _model(parser)
    steering = _controls(parser, "may be repeated, to stack them")
    about = "in place of the stored one; give one for all controls or one for each"
    _repeated(steering, "--strength", values.number, "X", about)
    about = "a classifier's label, one for all or one for each (default: POSITIVE)"
    _repeated(steering, "--label", values.text, "LABEL", about)
    _sampling(parser, tokens=64)
    output = _output(parser, "FILE", "write JSON Lines as the texts come; run again to resume")
    _option(output, "--report", values.file, "FILE", "write the text as HTML, coloured by the steering")


def _sweep(parser: _Parser) -> None:
    _prompts(parser, "to continue at each strength", required=True)
    _model(parser)
    steering = _controls(parser, "one", required=True)
    about = "(default: 0, 0.5, 1, 1.5 and 2 times the control's own)"
    _option(steering, "--strengths", values.numbers, "X,X", about, nargs="+", action="extend")
    _option(steering, "--control-label", values.text, "LABEL", "a classifier control's (default: --label)")
    scoring = parser.add_argument_group("scoring")
    _option(scoring, "--scorer", values.text, "S", "a classifier's hub id or folder, which rates the texts")
    _option(scoring, "--label", values.text, "LABEL", "the scorer's label (default: POSITIVE)")
    _flag(scoring, "--include-prompt", "rate the prompt with its continuation")
    _option(scoring, "--reference", values.text, "TEXT", "also measure the plain model with this instruction")
    _option(scoring, "--samples", values.count, "N", "texts a prompt", default=1)
    _sampling(parser, tokens=32)
    _output(parser, "FILE", "the HTML report")


def _inspect(parser: _Parser) -> None:
    _option(parser, "control", values.path, "DIR", "a folder that steerx fit wrote, or a control's file")
    _json(parser)


def _model(parser: _Parser) -> None:
    group = parser.add_argument_group("model")
    _option(group, "--model", values.text, "M", "a hub id or a folder", required=True)
    placement = group.add_mutually_exclusive_group()
    _device(placement)
    maps = "auto", "balanced", "balanced_low_0", "sequential"
    _option(placement, "--device-map", str, "MAP", f"split the model: {', '.join(maps)}", choices=maps)
    about = "(default: float32 on a CPU, else the model's own)"
    group.add_argument("--dtype", choices=("float32", "bfloat16", "float16", "auto"), help=about)
    about = "ignore the model's chat template"
    group.add_argument("--no-chat", dest="chat", action="store_false", default=None, help=about)
    _option(group, "--batch-size", values.count, "N", "texts in one forward", default=16)
    _option(group, "--seed", values.whole, "N", "for sampling", default=0)
    _flag(group, "--allow-transfer", "accept a control or SAE made for another model of the same width")


def _device(group: Any) -> None:
    _option(group, "--device", values.text, "D", "such as cpu or cuda:1 (default: the best available)")


def _prompts(group: Any, use: str, required: bool = False) -> None:
    about = f"a text file with a prompt a line, or a table with a prompt column, {use}"
    _option(group, "--prompts", values.path, "FILE", about, required=required)
    _option(group, "--prompt-column", values.text, "NAME", "(default: prompt, messages or text)")
    _option(group, "--encoding", values.encoding, "NAME", "of the files that are read (default: UTF-8)")


def _controls(parser: _Parser, how_many: str, required: bool = False) -> Any:
    group = parser.add_argument_group("steering")
    about = f"a saved control, or a classifier's hub id or folder; {how_many}"
    _repeated(group, "--control", values.text, "DIR", about, required=required)
    about = "how a classifier steers (default: fudge)"
    group.add_argument("--method", choices=("fudge", "rad", "args"), help=about)
    _flag(group, "--invert", "steer away from the label, with every control")
    return group


def _sampling(parser: _Parser, tokens: int) -> None:
    group = parser.add_argument_group("sampling (by default with the model's own settings)")
    about = "the most new tokens a text (default: %(default)s)"
    group.add_argument(
        "--tokens", "--max-new-tokens", type=values.count, metavar="N", default=tokens, help=about
    )
    _option(group, "--temperature", values.from_zero, "X", "0 always takes the likeliest token")
    _option(group, "--top-k", values.whole, "N", "sample from the N likeliest tokens; 0 for all")
    _option(group, "--top-p", values.share, "X", "sample from the likeliest tokens that hold this mass")
    _option(group, "--repetition-penalty", values.above_zero, "X", "above 1 discourages repeats")
    about = "trade memory and a warm-up for speed (default: from 32 new tokens in all)"
    group.add_argument("--optimize", action=argparse.BooleanOptionalAction, help=about)


def _output(parser: _Parser, metavar: str, about: str, required: bool = False) -> Any:
    group = parser.add_argument_group("output")
    _option(
        group, "--out", values.path if metavar == "DIR" else values.file, metavar, about, required=required
    )
    _flag(group, "--force", "replace an existing output")
    _json(group)
    about = "show progress bars (default: on a terminal)"
    group.add_argument("--progress", action=argparse.BooleanOptionalAction, help=about)
    return group


def _json(group: Any) -> None:
    _flag(group, "--json", "print the result as JSON")
