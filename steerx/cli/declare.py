"""Declaring a command's options: one at a time, and the groups that commands share."""

from __future__ import annotations

from argparse import ArgumentParser, BooleanOptionalAction
from typing import Any

from steerx.cli import values


def option(group: Any, name: str, kind: Any, metavar: str, help: str, **more: Any) -> None:
    default = " (default: %(default)s)" if more.get("default") not in (None, []) else ""
    group.add_argument(name, type=kind, metavar=metavar, help=help + default, **more)


def repeated(group: Any, name: str, kind: Any, metavar: str, help: str, **more: Any) -> None:
    option(group, name, kind, metavar, help, action="append", default=[], **more)


def flag(group: Any, name: str, help: str) -> None:
    group.add_argument(name, action="store_true", help=help)


def model(parser: ArgumentParser, optional: bool = False) -> None:
    group = placed_model(parser, optional)
    writing(group)
    option(group, "--batch-size", values.count, "N", "texts in one forward", default=16)


def placed_model(parser: ArgumentParser, optional: bool = False) -> Any:
    """With ``optional``, `controls.settle_model` finds the model if none is given."""
    group = parser.add_argument_group("model")
    about = "a hub id or a folder" + " (default: the one that the control records)" * optional
    option(group, "--model", values.text, "M", about, required=not optional)
    placement = group.add_mutually_exclusive_group()
    device(placement)
    maps = "auto", "balanced", "balanced_low_0", "sequential"
    option(placement, "--device-map", str, "MAP", f"split the model: {', '.join(maps)}", choices=maps)
    about = "(default: float32 on a CPU, else the model's own if the device has it)"
    group.add_argument("--dtype", choices=("float32", "bfloat16", "float16", "auto"), help=about)
    flag(group, "--allow-transfer", "accept a control or SAE made for another model of the same width")
    return group


def writing(group: Any) -> None:
    about = "ignore the model's chat template"
    group.add_argument("--no-chat", dest="chat", action="store_false", default=None, help=about)
    option(group, "--seed", values.whole, "N", "for sampling", default=0)


def device(group: Any) -> None:
    option(group, "--device", values.text, "D", "such as cpu or cuda:1 (default: the best available)")


def examples(parser: ArgumentParser, positive: str, required: bool = False) -> Any:
    data = parser.add_argument_group("data")
    about = (
        "CSV, TSV, JSON, Parquet or xlsx with the columns text and label, or prompt, positive and negative; "
        "or two files, the positives and then the negatives; - is standard input"
    )
    option(
        data, "--data", values.path, "FILE", about, nargs="+", action="extend", default=[], required=required
    )
    option(data, "--positive", values.text, "LABEL", positive)
    repeated(data, "--negative", values.text, "LABEL", "may be repeated (default: every other label)")
    option(data, "--text-column", values.text, "NAME", "the texts' column", default="text")
    option(data, "--label-column", values.text, "NAME", "the labels' column", default="label")
    return data


def prompts(group: Any, use: str, required: bool = False) -> None:
    about = f"a text file with a prompt a line, a table with a prompt column, or - for standard input, {use}"
    option(group, "--prompts", values.path, "FILE", about, required=required)
    option(
        group, "--prompt-column", values.text, "NAME", "(default: a usual name, such as prompt or question)"
    )
    option(group, "--encoding", values.encoding, "NAME", "of the files that are read (default: UTF-8)")


def controls(parser: ArgumentParser, how_many: str, required: bool = False) -> Any:
    group = parser.add_argument_group("steering")
    about = f"a saved control or a classifier, as a path or a hub id; {how_many}"
    repeated(group, "--control", values.text, "DIR", about, required=required)
    classifier_method(group)
    return group


def classifier_method(group: Any) -> None:
    about = "how a classifier steers (default: fudge)"
    group.add_argument("--method", choices=("fudge", "rad", "args"), help=about)
    flag(group, "--invert", "steer away from the label, with every control")


def conversation(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("conversation")
    option(group, "--system", values.text, "TEXT", "a system prompt")
    about = "a variable of the chat template, such as enable_thinking=false; may be repeated"
    repeated(group, "--template-option", values.setting, "NAME=VALUE", about)


def sampling(parser: ArgumentParser, tokens: int) -> None:
    group = parser.add_argument_group("sampling (by default with the model's own settings)")
    about = "the most new tokens a text (default: %(default)s)"
    group.add_argument(
        "--tokens", "--max-new-tokens", type=values.count, metavar="N", default=tokens, help=about
    )
    option(group, "--temperature", values.from_zero, "X", "0 always takes the likeliest token")
    option(group, "--top-k", values.whole, "N", "sample from the N likeliest tokens; 0 for all")
    option(group, "--top-p", values.share, "X", "sample from the likeliest tokens that hold this mass")
    option(group, "--repetition-penalty", values.above_zero, "X", "above 1 discourages repeats")
    about = "trade memory and a warm-up for speed (default: from 32 new tokens in all, but not on a GPU)"
    group.add_argument("--optimize", action=BooleanOptionalAction, help=about)


def output(parser: ArgumentParser, metavar: str, about: str, required: bool = False) -> Any:
    group = parser.add_argument_group("output")
    option(
        group, "--out", values.path if metavar == "DIR" else values.file, metavar, about, required=required
    )
    flag(group, "--force", "replace an existing output")
    json(group)
    about = "show progress bars (default: on a terminal)"
    group.add_argument("--progress", action=BooleanOptionalAction, help=about)
    return group


def json(group: Any) -> None:
    flag(group, "--json", "print the result as JSON")
