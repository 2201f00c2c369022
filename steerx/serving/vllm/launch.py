"""Starting ``vllm serve`` with the plugin, and with defaults that keep it on this machine."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any

from steerx._support.extras import require
from steerx.serving.vllm import KEY, WORKER, plugin

MIDDLEWARE = "steerx.serving.vllm.middleware.ModelNames"
_SHUTDOWN_SECONDS = 60  # for requests that are under way at SIGTERM


def keep_private(api_key: str | None) -> None:
    """Set what vLLM reads from the environment. A user's own values stay."""
    os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
    if "VLLM_HOST_IP" not in os.environ:  # its processes would listen for each other on a public address
        os.environ["VLLM_HOST_IP"] = "127.0.0.1"
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    if api_key is not None:
        os.environ["VLLM_API_KEY"] = api_key


def serve(arguments: Sequence[str], settings: Mapping[str, Any], api_key: str | None) -> None:
    """Run until a signal. ``arguments`` are those of ``vllm serve``, and ``settings`` the plugin's."""
    keep_private(api_key)
    require("vllm", "vllm")
    plugin.check_version()
    from vllm.entrypoints.cli import serve as command
    from vllm.entrypoints.common.startup import cli_env_setup
    from vllm.logger import configure_logging_from_args
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    from steerx.serving.vllm.middleware import checked_keys

    cli_env_setup()
    # By vLLM's default any web page may call the server, and SIGTERM cuts off its replies.
    defaults = ["--allowed-origins", "[]", "--shutdown-timeout", str(_SHUTDOWN_SECONDS)]
    parser, serving = FlexibleArgumentParser(prog="vllm"), command.ServeSubcommand()
    serving.subparser_init(parser.add_subparsers(dest="subparser"))
    parsed = parser.parse_args(["serve", arguments[0], *defaults, *arguments[1:]])
    if parsed.grpc:
        raise ValueError("over gRPC no model name chooses a steering; leave --grpc out")
    checked_keys(parsed)
    parsed.additional_config = {**parsed.additional_config, KEY: dict(settings)}
    parsed.middleware = [*parsed.middleware, MIDDLEWARE]
    parsed.worker_cls = WORKER if parsed.worker_cls == "auto" else parsed.worker_cls
    configure_logging_from_args(parsed)
    serving.validate(parsed)
    serving.cmd(parsed)
