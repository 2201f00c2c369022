"""``steerx info``."""

from __future__ import annotations

import platform
from argparse import ArgumentParser, Namespace
from importlib import metadata

import steerx
from steerx._support.terminal import table
from steerx.cli import console, declare

SUMMARY = "Show versions, the back ends that were built, and the one that each device uses."
EXAMPLES = [""]


def add_options(parser: ArgumentParser) -> None:
    declare.json(parser)


def run(options: Namespace) -> None:
    info = steerx.build_info()
    versions = {name: version(name) for name in ("steerx", "torch", "transformers")}
    versions["python"] = f"{platform.python_version()} on {platform.system()} {platform.machine()}"
    rows = [
        *versions.items(),
        ("built", ", ".join(info["built"]) or "nothing"),
        *(("in use", f"{backend} on {device}") for device, backend in info["in_use"].items()),
        *(("note", note) for note in info["notes"]),
    ]
    console.show_result(options, {"versions": versions, **info}, table(rows))


def version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "(not installed)"
