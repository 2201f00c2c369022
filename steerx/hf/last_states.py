"""The final state of the last token that went into each cache.

transformers' loops call a logits processor after the forward, and do not keep the state that gave the
scores. So a hook notes it. The note is filed under the cache, which tells one generation from another.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from steerx.hf.caches import cached_length, forkable_cache
from steerx.hf.states import hidden

_states: weakref.WeakKeyDictionary[Any, tuple[int | None, Tensor]] = weakref.WeakKeyDictionary()
_watches: weakref.WeakValueDictionary[int, Watch] = weakref.WeakValueDictionary()  # by the decoder's id
_lock = threading.Lock()


class Watch:
    """While this lives, the decoder's forwards are noted. It changes none of their results."""

    def __init__(self, decoder: nn.Module) -> None:
        self.decoder = decoder
        weakref.finalize(self, decoder.register_forward_hook(note_forward).remove)


def watch(decoder: nn.Module) -> Watch:
    """The decoder's one `Watch`."""
    with _lock:
        return _watches.get(id(decoder)) or _watches.setdefault(id(decoder), Watch(decoder))


def note(cache: Any, states: Tensor) -> None:
    _states[cache] = cached_length(cache), states


def recall(cache: Any) -> Tensor | None:
    """``[B, H]``, if noted. Compiled forwards note nothing, so a note counts only at its own length."""
    length, states = (None, None) if cache is None else _states.get(cache, (None, None))
    return states if states is not None and length == cached_length(cache) else None


def note_forward(decoder: nn.Module, args: Any, output: Any) -> None:
    if torch.compiler.is_compiling() or not isinstance(output, Mapping):
        return
    if (cache := forkable_cache(output)) is not None:
        note(cache, hidden(output)[:, -1].detach().clone())  # a view would keep the whole prompt's states
