"""A plugin that lets each request to an unmodified vLLM choose its steering.

`plugin` is the entry point. It makes a `plan` when an engine is configured, and checks each request
against that. `worker` steers the model, and `middleware` reads the choice from a request's model name.
"""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

KEY = "steerx"  # in an engine's additional_config, and in a request's extra_args
WORKER = "steerx.serving.vllm.worker.Worker"


def engine_options(controls: Mapping[str, str | os.PathLike[str]], **settings: Any) -> dict[str, Any]:
    """Keyword arguments for ``vllm.LLM`` that make it serve these saved controls, by name.

    A request then chooses with ``SamplingParams(extra_args={"steerx": "french:0.5"})``.

    Args:
        settings: ``max_strength``, ``max_controls`` and ``allow_transfer``, as in ``steerx serve``.
    """
    paths = {name: os.fspath(path) for name, path in controls.items()}
    # The plugin would choose this worker itself. Named here, it stops an engine that did not load the plugin.
    return {"additional_config": {KEY: {"controls": paths, **settings}}, "worker_cls": WORKER}


def settings_in(additional_config: Any) -> Any:
    return additional_config.get(KEY) if isinstance(additional_config, dict) else None


def asks(params: Any) -> bool:
    """Whether a request names a steering at all. One for pooling has no ``extra_args``."""
    return KEY in (getattr(params, "extra_args", None) or ())
