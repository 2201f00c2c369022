"""Reading once the tokens that every row begins with, such as a chat template's system prompt."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicLayer

from steerx.decoding.loop import generate
from steerx.hf.caches import cache_argument, new_cache
from steerx.hf.states import FINAL_NORM, run_until
from steerx.hf.structure import TextStack, evaluating, text_stack
from steerx.text.prompts import padded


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


def generate_after_opening(model: Any, prompts: Sequence[Sequence[int]], **options: Any) -> Tensor:
    """The new tokens ``[B, T]`` of `steerx.generate`. A vector has to be applied around the call."""
    stack = text_stack(model)
    with evaluating(model):
        shared, cache = read_opening(stack, prompts)
        ids, mask = padded([prompt[shared:] for prompt in prompts], "left", stack.device)
        opening = ids.new_tensor(prompts[0][:shared]).expand(len(prompts), -1)
        ids, mask = torch.cat([opening, ids], dim=1), torch.cat([torch.ones_like(opening), mask], dim=1)
        output: Tensor = generate(model, input_ids=ids, attention_mask=mask, **options, **cache)
    return output[:, ids.shape[1] :]


def _can_share(stack: TextStack) -> bool:
    if not stack.accepts("position_ids") or cache_argument(stack) is None or stack.rescales_after:
        return False
    if getattr(stack.config, "block_types", None):  # recurrent blocks that keep their state themselves
        return False
    # Padding may follow the opening, and a sliding window would count it.
    return all(type(layer) is DynamicLayer for layer in new_cache(stack).layers)
