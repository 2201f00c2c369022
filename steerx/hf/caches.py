"""Making a model's cache, and finding it among a forward's arguments."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from transformers.cache_utils import Cache, DynamicCache

from steerx.hf.structure import TextStack

_CACHE_NAMES = ("cache", "past_key_values", "cache_params")  # by model and by transformers version


def new_cache(stack: TextStack) -> Any:
    return DynamicCache(config=stack.config)


def cache_argument(stack: TextStack) -> str | None:
    return next(filter(stack.accepts, _CACHE_NAMES), None)


def cache_name(kwargs: Mapping[str, Any]) -> str | None:
    """The key under which ``kwargs`` holds a cache."""
    return next((name for name in _CACHE_NAMES if isinstance(kwargs.get(name), Cache)), None)


def forkable_cache(kwargs: Mapping[str, Any]) -> Any:
    """The cache in ``kwargs``, if all of its state is in its layers and on their devices; else None."""
    cache = kwargs.get(cache_name(kwargs) or "")
    return cache if type(cache) is DynamicCache and not cache.offloading else None
