"""``steerx serve --engine vllm``."""

from __future__ import annotations

from argparse import Namespace

from steerx.cli import controls
from steerx.serving.catalogue import base_name
from steerx.serving.limits import Limits

# Options of the embedded engine, with what takes the place of each.
_REPLACED = {
    "device": ("--device", "CUDA_VISIBLE_DEVICES"),
    "device_map": ("--device-map", "-- --tensor-parallel-size N"),
    "invert": ("--invert", "a negative strength in the model name"),
    "most_prompt_tokens": ("--max-prompt-tokens", "-- --max-model-len N"),
    "most_new_tokens": ("--max-new-tokens", "-- --max-model-len N"),
    "most_batch": ("--batch-size", "-- --max-num-seqs N"),
    "most_queue": ("--max-queue", "-- --max-num-queued-reqs N"),
}


def run(options: Namespace, sources: dict[str, controls.Source], limits: Limits, api_key: str | None) -> None:
    for name, (option, other) in _REPLACED.items():
        if (value := getattr(options, name)) is not None and value is not False:
            options.refuse(f"{option} is for the embedded engine; with vLLM, use {other}")
    for source in sources.values():
        if source.is_classifier:
            options.refuse(f"vLLM cannot run the classifier {source.name}; make a head with steerx distill")
    controls.warn_of_uncalibrated([*sources.values()])
    from steerx.serving.vllm import launch

    arguments = [options.model, "--served-model-name", options.name or base_name(options.model)]
    arguments += ["--host", options.host, "--port", str(options.port)]
    arguments += ["--dtype", options.dtype] if options.dtype else []
    arguments += ["--enforce-eager"] if options.optimize is False else []
    settings = {
        "controls": {name: source.name for name, source in sources.items()},
        "max_strength": limits.strength,
        "max_controls": limits.stack,
        "max_body_bytes": limits.body_bytes,
        "allow_transfer": options.allow_transfer,
    }
    launch.serve([*arguments, *options.vllm_options], settings, api_key)
