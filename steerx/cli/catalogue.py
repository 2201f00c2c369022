"""What ``serve`` and ``chat`` share: controls that have names, and an engine that runs them."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING

from steerx.cli import console, controls, declare, values
from steerx.serving.catalogue import Catalogue, base_name, named_sources
from steerx.serving.limits import Limits

if TYPE_CHECKING:
    from steerx.serving.engine import Engine


def add_options(parser: ArgumentParser) -> None:
    steering = declare.controls(parser, "may be repeated, and NAME=DIR names it")
    about = "a classifier's label, one for all or one for each (default: POSITIVE)"
    declare.repeated(steering, "--label", values.text, "LABEL", about)


def find_sources(options: Namespace) -> dict[str, controls.Source]:
    """Each ``--control`` under its name. This also settles ``--model``."""
    if console.is_launched():
        options.refuse(f"{options.command} runs in one process; split a model with --device-map")
    try:
        named = named_sources(options.control)
    except ValueError as error:
        options.refuse(str(error))
    options.control = list(named.values())
    return dict(zip(named, controls.find_sources(options, options.label), strict=True))


@contextmanager
def running(
    options: Namespace, sources: dict[str, controls.Source], limits: Limits, base: str | None = None
) -> Iterator[tuple[Engine, Catalogue]]:
    """The engine, once every control has written a token on it."""
    from steerx.cli.runtime import loaded
    from steerx.serving.engine import Engine

    controls.check_saved([*sources.values()])
    controls.warn_of_uncalibrated([*sources.values()])
    with ExitStack() as held:
        with _one_thread():
            model, tokenizer, _ = held.enter_context(loaded(options))
            found = {
                name: controls.load_control(options, each, model, tokenizer) for name, each in sources.items()
            }
            engine = Engine(model, tokenizer, limits, optimize=options.optimize is not False)
        catalogue = Catalogue(base or base_name(options.model), found, limits)
        held.enter_context(engine)
        for name in catalogue.names:
            _try_out(engine, catalogue, name)
        yield engine, catalogue


@contextmanager
def _one_thread() -> Iterator[None]:
    """Keep this thread from starting OpenMP workers of its own.

    Beside the engine's, they would outnumber the cores, and OpenMP would then sleep between operations.
    """
    import torch

    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def _try_out(engine: Engine, catalogue: Catalogue, name: str) -> None:
    from steerx.serving.jobs import Job

    prompt = engine.tokens.encode_raw(["Hello there"])[0]
    try:
        list(engine.follow([lambda deliver: Job(prompt, 1, deliver, catalogue.resolve(name))]))
    except Exception as error:
        raise RuntimeError(f"{name} cannot write: {console.explain(error)}") from error
