"""What ``--control`` names: a saved control, or a classifier."""

from __future__ import annotations

import hashlib
import os
import re
from argparse import Namespace
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import steerx
from steerx._support import storage
from steerx.cli import console


@dataclass(frozen=True)
class Source:
    name: str  # a saved control's path, also if it came from the hub, or a classifier's name
    is_classifier: bool
    label: str | None
    strength: float | None


def find_sources(
    options: Namespace, labels: Sequence[str], strengths: Sequence[float] = (), classifiers: bool = True
) -> list[Source]:
    found = [
        _find(name, bool(labels)) if classifiers else (find_saved(name), False) for name in options.control
    ]
    kinds = [is_classifier for _, is_classifier in found]
    if (labels or options.method) and not any(kinds):
        options.refuse("a label and --method are for a --control that is a classifier")
    if (strengths or options.invert) and not kinds:
        options.refuse("--strength and --invert need a --control")
    each_label = iter(_one_each(options, "--label", labels, sum(kinds), "classifiers"))
    each_strength = _one_each(options, "--strength", strengths, len(kinds), "controls")
    settle_model(options, [name for name, is_classifier in found if not is_classifier])
    return [
        Source(name, is_classifier, next(each_label) if is_classifier else None, strength)
        for (name, is_classifier), strength in zip(found, each_strength, strict=True)
    ]


def find_saved(name: str) -> str:
    """The path of a saved control. One on the hub is fetched."""
    if os.path.exists(name):
        return name
    from steerx.hf import hub

    if hub.names_hub(name):
        return str(hub.fetch(name))
    raise FileNotFoundError(f"{name}: there is no such folder or file")


def _find(name: str, has_label: bool) -> tuple[str, bool]:
    """Where it is, and whether it is a classifier. On the hub, the repository's files tell."""
    if not os.path.exists(name):
        from steerx.hf import hub

        if hub.names_hub(name):
            try:
                return str(hub.fetch(name)), False
            except FileNotFoundError:
                for config in "config.json", "adapter_config.json":
                    with suppress(FileNotFoundError):
                        hub.fetch(name, config)
                        return name, True
                raise
    return name, names_classifier("--control", name, has_label)


def settle_model(options: Namespace, saved: Sequence[str]) -> None:
    """Without ``--model``, take the first that these saved controls record and that is still there."""
    if options.model:
        return
    names = [name for path in saved if (name := (description(path)["model"] or {}).get("name"))]
    options.model = next((name for name in names if os.path.isdir(name) or not os.path.isabs(name)), None)
    if not options.model:
        cause = f"the control's model is no longer in {names[0]}" if names else "no control records one"
        options.refuse(f"--model is needed, since {cause}")


def description(path: storage.StrPath) -> dict[str, Any]:
    """`steerx.controls.describe`, from the file's header if that has it, which spares importing torch."""
    file = Path(storage.control_file(path))
    if file.is_file() and storage.is_safetensors(file):
        with storage.reading(file, "control"):
            if isinstance(found := storage.read_header(file).get(storage.DESCRIPTION), dict):
                return found
    from steerx.controls.loading import describe

    return describe(path)


def content_of(source: Source) -> list[str]:
    """Digests of a saved control's files."""
    if source.is_classifier:
        return []
    file = Path(storage.control_file(source.name))
    files = [file] if file.is_file() else sorted(file.parent.glob("probe.*"))
    return [hashlib.sha256(each.read_bytes()).hexdigest() for each in files]


def check_saved(sources: Sequence[Source]) -> None:
    """Raise for a damaged file, before a model is loaded for it."""
    from steerx.controls.loading import describe

    for source in sources:
        if not source.is_classifier:
            describe(source.name)


def load_control(options: Namespace, source: Source, model: Any, tokenizer: Any) -> Any:
    from steerx.controls.control import single_strength

    control: Any
    if source.is_classifier:
        method = getattr(steerx, (options.method or "fudge").upper())
        option = "--control-label" if options.command == "sweep" else "--label"
        scorer = load_scorer(source.name, source.label, model, option)
        control = method(model, tokenizer, scorer, invert=options.invert)
    else:
        control = steerx.load(source.name, model, tokenizer, allow_transfer=options.allow_transfer)
    strength = single_strength(control) if source.strength is None else source.strength
    return control.with_strength(-strength if options.invert and not source.is_classifier else strength)


def load_scorer(name: str, label: str | None, model: Any, option: str = "--label") -> Any:
    from steerx.scorers.scorer import POSITIVE

    loaded = steerx.Scorer(name, 0, device=model.device)
    # A number is an index, unless labels are named by numbers, as stars are.
    by_index = label and label.isdecimal() and not any(map(str.isdecimal, loaded.labels))
    try:
        return steerx.Scorer(loaded.model, int(label) if label and by_index else label or POSITIVE)
    except ValueError as error:
        raise ValueError(f"{name}: {error}. Choose one with {option}") from error


def warn_of_uncalibrated(sources: Sequence[Source]) -> None:
    from steerx.cli import record

    for source in sources:
        fit = not source.is_classifier and source.strength is None and record.read(Path(source.name))
        if fit and not fit["finished"]:
            console.warn(f"the calibration of {source.name} did not finish; choose a --strength")


def names_classifier(option: str, name: str, expected: bool) -> bool:
    """Whether ``name`` is a model's folder or hub id. A bare word is an id only where one is ``expected``."""
    path = Path(name)
    if path.exists():
        return (path / "config.json").exists() and not any(path.glob("control.*"))
    # A mistyped folder should not be looked up on the hub.
    if re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", name) and (
        not path.parent.is_dir() if "/" in name else expected
    ):
        return True
    raise FileNotFoundError(f"{option} {name}: there is no such folder or file, and a hub id is owner/name")


def _one_each(options: Namespace, option: str, given: Sequence[Any], count: int, what: str) -> list[Any]:
    if len(given) not in (0, 1, count):
        options.refuse(f"{option} is given {len(given)} times for {count} {what}; give one, or one for each")
    return list(given) if len(given) == count else [given[0] if given else None] * count
