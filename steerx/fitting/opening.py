"""Reading once the tokens that every row begins with, such as a chat template's system prompt."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import takewhile
from typing import Any

import torch
from transformers.cache_utils import DynamicLayer

from steerx.hf.caches import cache_argument, new_cache
from steerx.hf.states import FINAL_NORM, run_until
from steerx.hf.structure import TextStack


def read_opening(stack: TextStack, prompts: Sequence[Sequence[int]]) -> tuple[int, dict[str, Any]]:
    """How many tokens were read, and a forward's argument with their cache for each row.

    Gradients pass through the cache. Each prompt's last token is left unread, and so is everything if
    a block has anything but full attention.
    """
    columns = zip(*(prompt[:-1] for prompt in prompts), strict=False)
    length = len([*takewhile(lambda column: len(set(column)) == 1, columns)])
    if length == 0 or len(prompts) == 1 or not _can_share(stack):
        return 0, {}
    cache = new_cache(stack)
    argument = {str(cache_argument(stack)): cache}
    input_ids = torch.tensor([prompts[0][:length]], device=stack.device)
    run_until(stack, [FINAL_NORM], {"input_ids": input_ids, "use_cache": True, **argument})
    cache.batch_repeat_interleave(len(prompts))
    return length, argument


def _can_share(stack: TextStack) -> bool:
    if not stack.accepts("position_ids") or cache_argument(stack) is None or stack.rescales_after:
        return False
    if getattr(stack.config, "block_types", None):  # recurrent blocks that keep their state themselves
        return False
    # Padding may follow the opening, and a sliding window would count it.
    return all(type(layer) is DynamicLayer for layer in new_cache(stack).layers)
