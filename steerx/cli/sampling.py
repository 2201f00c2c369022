"""From the sampling options to the arguments of `steerx.complete` and `steerx.sweep`."""

from __future__ import annotations

from argparse import Namespace
from typing import Any

_OPTIMIZE_FROM = 32  # new tokens in all; fewer do not repay the copies of the weights and the warm-up


def sampling(options: Namespace) -> dict[str, Any]:
    """The settings on which the texts depend."""
    settings = {
        name: getattr(options, name) for name in ("temperature", "top_k", "top_p", "repetition_penalty")
    }
    if options.temperature == 0:
        settings = {"do_sample": False, "repetition_penalty": options.repetition_penalty}
    named = dict(options.template_option)
    settings |= {"system": options.system, "template_options": dict(sorted(named.items())) or None}
    given = {name: value for name, value in settings.items() if value is not None}
    batching = {"batch_size": options.batch_size, "seed": options.seed}
    return {"chat": options.chat, "max_new_tokens": options.tokens, **batching, **given}


def optimize(options: Namespace, model: Any, texts: int) -> bool:
    if options.optimize is not None:
        return bool(options.optimize)
    # On a GPU it would bring the CUDA graph, which has yet to run on a real card.
    return bool(model.device.type != "cuda" and texts * options.tokens >= _OPTIMIZE_FROM)
