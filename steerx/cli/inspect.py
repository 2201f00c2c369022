"""``steerx inspect``."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from steerx._support.terminal import table
from steerx.cli import console, controls, declare, values
from steerx.tables.text import listing

SUMMARY = "Show what a saved control holds."
EXAMPLES = ["happy", "joy --json"]


def add_options(parser: ArgumentParser) -> None:
    declare.option(
        parser,
        "control",
        values.text,
        "CONTROL",
        "a folder that steerx fit wrote, a control's file, or a hub id",
    )
    declare.json(parser)


def run(options: Namespace) -> None:
    show(options, Path(controls.find_saved(options.control)))


def show(options: Namespace, control: Path) -> None:
    console.show_result(options, *described(control))


def described(control: Path) -> tuple[dict[str, Any], str]:
    """As plain values, and as a table."""
    from steerx.cli import record

    found = controls.description(control)
    settings = found["settings"]
    strength = settings.get("beta", settings.get("strength"))
    found = {"path": str(control), "strength": strength, **found, "fit": record.read(control)}
    return found, table(_rows(found))


def _rows(found: dict[str, Any]) -> Iterator[tuple[str, object]]:
    yield "control", f"{found['path']} ({found['kind']})"
    if model := found["model"]:
        yield "model", model["name"] or model["type"]
    if found["strength"] is not None:
        yield "strength", _plain(found["strength"])
    if fit := found["fit"]:
        yield from _fit_rows(fit)
    others = {name: value for name, value in found["settings"].items() if name not in ("beta", "strength")}
    yield "settings", _plain({name: value for name, value in others.items() if not isinstance(value, dict)})
    yield from ((name, _plain(value)) for name, value in others.items() if isinstance(value, dict))
    for row in found["composition"]:
        yield f"latent {row['latent']}", f"weight {row['weight']:.3g}: {' '.join(map(repr, row['tokens']))}"
    if found["dropped"]:
        yield "dropped", f"{len(found['dropped'])} latents; --json gives the reasons"


def _fit_rows(fit: dict[str, Any]) -> Iterator[tuple[str, object]]:
    if fit["kl"] is not None or not fit["finished"]:
        yield "calibration", "none" if fit["kl"] is None else f"KL {fit['kl']:.3g} a token"
    if fit["instruction"]:
        yield "instruction", fit["instruction"]
    if fit["examples"]:
        positive, *negatives = (f"{label} ({count})" for label, count in fit["examples"].items())
        yield "examples", f"{positive} against {listing(negatives)}"
    if held := fit["held_out"]:
        counts = (f"{held[f'{name}_right']} of {held[name]} {name}" for name in ("positives", "negatives"))
        yield "accuracy", f"{held['accuracy']:.2f} on held-out texts: {' and '.join(counts)}"
    if fit["choice"]:
        yield "verdict", fit["choice"]["verdict"]


def _plain(value: object) -> str:
    if isinstance(value, dict):
        parts = ((name, each) for name, each in value.items() if each is not None)
        return ", ".join(
            f"{n}=({_plain(v)})" if isinstance(v, dict) else f"{n}={_plain(v)}" for n, v in parts
        )
    return f"{value:.4g}" if isinstance(value, float) else str(value)
