"""Editing the outputs of the blocks of a vLLM model."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from steerx.hooks.steering import Steering
from steerx.serving.edit_table import NONE, EditTable

# Whether a block of vLLM's own gives two tensors that its successor adds up. The others' first or only
# tensor is the whole stream. Both kinds may return "hidden_states, residual", so an unknown one is refused.
_ADDS_UP = {
    "Gemma2DecoderLayer": True,
    "Gemma3DecoderLayer": True,
    "GPT2Block": False,
    "GraniteDecoderLayer": False,
    "GraniteMoeHybridAttentionDecoderLayer": False,
    "MistralDecoderLayer": True,
    "MixtralDecoderLayer": True,
    "Qwen3DecoderLayer": True,
    "Qwen3MoeDecoderLayer": True,
}
_ELSEWHERE = "PPMissingLayer"  # stands for a block on another stage of the pipeline


class BlockEdits:
    """Hooks that read each token's choices from two buffers, whose addresses a CUDA graph can hold."""

    def __init__(self, steerings: Sequence[Steering], tokens: int, places: int, device: torch.device) -> None:
        self.table, self.places = EditTable([steering.edits for steering in steerings], device), places
        self.choices = torch.full((tokens, places), NONE, device=device)
        self.strengths = torch.zeros((tokens, places), dtype=torch.float32, device=device)

    def install(self, model: nn.Module, depth: int, is_transformers: bool) -> None:
        blocks = _blocks(model, depth, is_transformers)
        for index in self.table.blocks:
            if (kind := type(blocks[index]).__name__) != _ELSEWHERE:
                blocks[index].register_forward_hook(self._hook(index, not is_transformers and _ADDS_UP[kind]))

    def _hook(self, block: int, adds_up: bool) -> Any:
        def hook(module: nn.Module, args: Any, output: Any) -> Any:
            if isinstance(output, Tensor):
                return self.edited(block, output)
            if not adds_up:
                return self.edited(block, output[0]), *output[1:]
            states, residual = output
            stream = states + residual
            edited = self.edited(block, stream)
            # The next norm may add the pair without rounding. So what is not edited stays a pair.
            same = edited == stream
            return states.where(same, 0.0), residual.where(same, edited)

        return hook

    def edited(self, block: int, states: Tensor) -> Tensor:
        """``states`` are ``[tokens, H]`` or ``[1, tokens, H]``."""
        if states.ndim > 3:
            raise ValueError("steerx cannot steer a model with several residual streams on vLLM")
        tokens, width = states.shape[-2:]
        rows = states.reshape(tokens, 1, width)
        for place in range(self.places):
            for change in self.table.gather(
                block, self.choices[:tokens, place], self.strengths[:tokens, place]
            ):
                rows = change(rows)
        return rows.reshape(states.shape)


def _blocks(model: Any, depth: int, is_transformers: bool) -> nn.ModuleList:
    root = model.model.get_decoder() if is_transformers else model
    for blocks in root.modules():
        if isinstance(blocks, nn.ModuleList) and len(blocks) == depth:
            kinds = {type(block).__name__ for block in blocks} - {_ELSEWHERE}
            if is_transformers or kinds <= _ADDS_UP.keys():
                return blocks
    advice = "" if is_transformers else "; start vLLM with --model-impl transformers"
    raise ValueError(f"steerx does not know the blocks of vLLM's {type(model).__name__}{advice}")
