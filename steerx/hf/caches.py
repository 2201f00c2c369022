"""Making a model's cache, and finding it among a forward's arguments."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from importlib import import_module
from typing import Any

from steerx.hf.structure import TextStack

_CACHE_NAMES = ("cache", "past_key_values", "cache_params")  # by model and by transformers version


@functools.cache
def _caches() -> Any:
    """Not imported at the top: controls also serve engines that lack transformers."""
    return import_module("transformers.cache_utils")


def new_cache(stack: TextStack) -> Any:
    return _caches().DynamicCache(config=stack.config)


def cache_argument(stack: TextStack) -> str | None:
    return next(filter(stack.accepts, _CACHE_NAMES), None)


def cache_name(kwargs: Mapping[str, Any]) -> str | None:
    """The key under which ``kwargs`` holds a cache."""
    return next((name for name in _CACHE_NAMES if isinstance(kwargs.get(name), _caches().Cache)), None)


def forkable_cache(kwargs: Mapping[str, Any]) -> Any:
    """The cache in ``kwargs``, if all of its state is in its layers and on their devices; else None."""
    cache: Any = kwargs.get(cache_name(kwargs) or "")
    return cache if type(cache) is _caches().DynamicCache and not cache.offloading else None


def cached_length(cache: Any) -> int | None:
    """How many columns the cache has read, or None if every layer is recurrent.

    A hybrid model may leave some layers unused, so the first layer's length is not enough.
    """
    lengths = (
        layer.get_seq_length() for layer in cache.layers if isinstance(layer, _caches().CacheLayerMixin)
    )
    length = next(lengths, None if cache.layers else cache.get_seq_length())
    return None if length is None else int(length or next(filter(None, lengths), 0))
