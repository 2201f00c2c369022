"""``steerx serve``."""

from __future__ import annotations

import logging
import os
from argparse import ArgumentParser, BooleanOptionalAction, Namespace

from steerx._support.extras import require
from steerx.cli import catalogue, console, declare, serve_vllm, values
from steerx.serving.access import KEY_VARIABLE, check_address
from steerx.serving.limits import Limits

SUMMARY = "Serve OpenAI's API, where the model name chooses the steering."
EXAMPLES = [
    "--control french=./french --control happy=./happy-fast",
    "--model ibm-granite/granite-4.0-350m --control french --port 8080 --max-strength 2",
    "--engine vllm --control french -- --tensor-parallel-size 2",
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
        declare.option(
            limits, option, kind, "N", f"{about} (default: {getattr(Limits, name)})", dest=f"most_{name}"
        )
    engine = parser.add_argument_group("engine")
    about = "vllm is for many users, and serves vectors and value heads (default: embedded)"
    engine.add_argument("--engine", choices=("embedded", "vllm"), default="embedded", help=about)
    engine.add_argument("vllm_options", nargs="*", metavar="-- OPTION", help="passed on to vllm serve")
    parser.set_defaults(progress=None)


def run(options: Namespace) -> None:
    api_key = os.environ.get(KEY_VARIABLE) if options.api_key is None else options.api_key
    check_address(options.host, api_key)
    sources = catalogue.find_sources(options)
    given = {name: most for name in _LIMITS if (most := getattr(options, f"most_{name}")) is not None}
    limits = Limits(**given)
    if options.engine == "vllm":
        return serve_vllm.run(options, sources, limits, api_key)
    if options.vllm_options:
        options.refuse(f"unrecognized arguments: {' '.join(options.vllm_options)}")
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
