"""The entry point that every process of every vLLM calls. It changes no engine that has no steerx settings.

vLLM has no hook for an engine's config or for a request's cache salt, so three of its methods are wrapped.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import asdict
from functools import wraps
from importlib import metadata
from typing import Any

from steerx.serving.vllm import KEY, WORKER, asks, settings_in

VERSION = "0.36.0"  # of vLLM, whose inner interfaces change with each release

is_registered = False


def register() -> None:
    global is_registered
    if is_registered:
        return
    from vllm.engine.arg_utils import EngineArgs

    _wrap(EngineArgs, "create_engine_config", _configure)
    if _installed() == VERSION:
        from vllm.v1.engine.core import EngineCore
        from vllm.v1.engine.input_processor import InputProcessor

        _wrap(InputProcessor, "process_inputs", _admit)
        _wrap(EngineCore, "preprocess_add_request", _salt)
        is_registered = True


def check_version() -> None:
    if _installed() != VERSION:
        raise ValueError(f"steerx steers vLLM {VERSION} only, not {_installed()}: pip install 'steerx[vllm]'")


def _installed() -> str:
    return metadata.version("vllm").partition("+")[0]  # builds for other devices add a label


def _wrap(owner: type, name: str, around: Callable[..., Any]) -> None:
    proceed = getattr(owner, name)
    setattr(owner, name, wraps(proceed)(lambda *args, **kwargs: around(proceed, *args, **kwargs)))


def _configure(proceed: Any, arguments: Any, /, *args: Any, **kwargs: Any) -> Any:
    settings = settings_in(getattr(arguments, "additional_config", None))
    if settings is None:
        return proceed(arguments, *args, **kwargs)
    check_version()
    from steerx.serving.vllm import controls, support

    saved, limits, allow_transfer = controls.read_settings(settings)
    config = proceed(arguments, *args, **kwargs)
    support.check_config(config)
    support.check_controls(saved.values(), config.model_config, allow_transfer, is_loaded=False)
    plan = controls.plan_for(config.model_config.served_model_name, saved, limits, allow_transfer)
    config.additional_config = {**config.additional_config, KEY: asdict(plan)}
    config.parallel_config.worker_cls = WORKER
    return config


def _admit(proceed: Any, processor: Any, /, *args: Any, **kwargs: Any) -> Any:
    """In the front end, where an error reaches the caller as an exception or a 400."""
    request = proceed(processor, *args, **kwargs)
    _check(processor.vllm_config, request)
    return request


def _salt(proceed: Any, core: Any, request: Any) -> Any:
    """In the core, which every front end's requests pass. An error here ends that request alone."""
    from vllm.utils import length_from_prompt_token_ids_or_embeds

    if plan := _check(core.vllm_config, request):
        length = length_from_prompt_token_ids_or_embeds(request.prompt_token_ids, request.prompt_embeds)
        salt = plan.salt(request.sampling_params, length, request.cache_salt)
        if salt != request.cache_salt:
            request.cache_salt, request.block_hashes = salt, None  # a front end may have hashed without it
    return proceed(core, request)


def _check(config: Any, request: Any) -> Any:
    """The engine's plan or None, if the request can be run. In a worker, an error would stop the engine."""
    params = request.sampling_params
    if settings_in(config.additional_config) is None and not asks(params):
        return None  # before the imports, which an engine without steering should not pay for
    from vllm.exceptions import VLLMValidationError

    from steerx.serving.errors import RequestError
    from steerx.serving.vllm.plan import Plan

    plan = Plan.of(config)
    try:
        if asks(params) and plan is None:
            raise RequestError("this engine was started without steerx controls")
        if plan and plan.chosen_by(params) and request.resumable:
            raise RequestError("a prompt that is streamed in parts cannot be steered")
    except RequestError as error:
        raise VLLMValidationError(str(error)) from None
    return plan
