"""``steerx serve``."""

from __future__ import annotations

import logging
import os
from argparse import ArgumentParser, BooleanOptionalAction, Namespace

from steerx._support.extras import require
from steerx.cli import catalogue, console, declare, values
from steerx.serving.access import KEY_VARIABLE, check_address
from steerx.serving.limits import Limits

SUMMARY = "Serve OpenAI's API, where the model name chooses the steering."
EXAMPLES = [
    "--control french=./french --control happy=./happy-fast",
    "--model ibm-granite/granite-4.0-350m --control french --port 8080 --max-strength 2",
]

# For each of the limits: its option, and what it counts.
_LIMITS = {
    "prompt_tokens": ("--max-prompt-tokens", values.count, "tokens in a prompt"),
    "new_tokens": ("--max-new-tokens", values.count, "tokens in a reply"),
    "strength": ("--max-strength", values.above_zero, "times a control's saved strength, of either sign"),
    "stack": ("--max-controls", values.count, "controls in a request"),
    "body_bytes": ("--max-body-bytes", values.count, "bytes in a request"),
    "batch": ("--batch-size", values.count, "texts that are written at once"),
    "queue": ("--max-queue", values.whole, "texts that wait for those"),
}


def add_options(parser: ArgumentParser) -> None:
    model = declare.placed_model(parser, optional=True)
    about = "what clients call the unsteered model (default: its hub id or its folder's name)"
    declare.option(model, "--name", values.text, "NAME", about)
    about = "trade memory for speed (default: on)"
    model.add_argument("--optimize", action=BooleanOptionalAction, help=about)
    catalogue.add_options(parser)
    address = parser.add_argument_group("address")
    about = "any but a loopback address needs an API key"
    declare.option(address, "--host", values.text, "ADDRESS", about, default="127.0.0.1")
    declare.option(address, "--port", values.port, "N", "0 takes a free one", default=8000)
    about = f"what clients must send; prefer {KEY_VARIABLE}, since other users can see a command line"
    declare.option(address, "--api-key", str, "KEY", about)
    limits = parser.add_argument_group("limits (the most that is accepted)")
    for name, (option, kind, about) in _LIMITS.items():
        declare.option(limits, option, kind, "N", about, dest=f"most_{name}", default=getattr(Limits, name))
    parser.set_defaults(progress=None)


def run(options: Namespace) -> None:
    api_key = os.environ.get(KEY_VARIABLE) if options.api_key is None else options.api_key
    check_address(options.host, api_key)
    sources = catalogue.find_sources(options)
    limits = Limits(**{name: getattr(options, f"most_{name}") for name in _LIMITS})
    for package in "fastapi", "uvicorn":
        require(package, "serve")
    from steerx.serving import server

    with (
        server.bound(options.host, options.port) as listener,
        catalogue.running(options, sources, limits, options.name) as (engine, known),
    ):
        from steerx.serving.app import create_app

        logging.basicConfig(format="%(asctime)s %(name)s: %(message)s")
        ready = f"Serving {', '.join(known.names)} at {server.url_of(listener)}/v1"
        server.run(create_app(engine, known, api_key), listener, lambda: console.note(ready))
