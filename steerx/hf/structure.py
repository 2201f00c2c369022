"""Finding the text stack of a language model, and naming places in it."""

from __future__ import annotations

import inspect
import threading
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import nn

from steerx._support.cleanup import Nested, finishing
from steerx.hf.intercept import Handler, compiled_parts, intercepting
from steerx.hf.sites import Site as Site


@dataclass(frozen=True, eq=False)
class TextStack:
    """A model and the parts of it that read text."""

    model: Any  # the transformers model inside any PEFT or torch.compile wrapper
    decoder: nn.Module  # embeddings, blocks and final norm
    blocks: nn.ModuleList
    config: Any

    @property
    def width(self) -> int:
        return int(self.config.hidden_size)

    @property
    def max_positions(self) -> int | None:
        limit = getattr(self.config, "max_position_embeddings", None) or getattr(
            self.config, "max_seq_len", None
        )
        return limit if isinstance(limit, int) and limit > 0 else None

    @property
    def extrapolates(self) -> bool:
        """Whether positions past ``max_positions`` can be computed at all."""
        return getattr(self.config, "rope_parameters", None) is not None

    @property
    def rescales_after(self) -> int | None:
        """The length past which the model reads the whole text with other rotary frequencies."""
        rope = getattr(self.config, "rope_parameters", None) or {}
        return rope["original_max_position_embeddings"] if rope.get("rope_type") == "longrope" else None

    @property
    def device(self) -> torch.device:
        """Where token ids go. Offloaded embeddings fetch them from the CPU."""
        device: torch.device = self.model.get_input_embeddings().weight.device
        return torch.device("cpu") if device.type == "meta" else device

    @property
    def vocabulary(self) -> int:
        """How many token ids the model can read."""
        embeddings = self.model.get_input_embeddings()
        return int(getattr(embeddings, "num_embeddings", None) or self.config.vocab_size)

    @property
    def stream_axis(self) -> int:
        """Where blocks that carry several residual streams stack them. The last axis is always the width."""
        return 0 if hasattr(self.config, "altup_num_inputs") else 2

    @cached_property
    def head(self) -> nn.Module | None:
        """The unembedding, if the model generates text."""
        return self.model.get_output_embeddings() if self.model.can_generate() else None

    @cached_property
    def _arguments(self) -> frozenset[str]:
        return frozenset(inspect.signature(self.model.forward).parameters)

    def accepts(self, argument: str) -> bool:
        return argument in self._arguments

    @cached_property
    def _compiled(self) -> list[tuple[nn.Module, str]]:
        return compiled_parts(self.model)

    def running(self, handlers: Iterable[tuple[nn.Module, Handler]]) -> AbstractContextManager[None]:
        """A block in which this caller's forwards go through ``handlers``; see `intercepting`."""
        return intercepting(handlers, self._compiled)

    def mask_of(self, input_ids: torch.Tensor) -> torch.Tensor:
        """The attention mask of rows that came without one. It raises where their padding is in doubt.

        A pad token that means nothing else is padding. An EOS or BOS may be either text or padding, so it
        counts as text only if every row begins with equally many.
        """
        special = getattr(self.model, "generation_config", None) or self.config
        pad, ends = special.pad_token_id, special.eos_token_id
        ends = ends if isinstance(ends, list) else [ends]
        certain = [] if pad in (special.bos_token_id, *ends) else [pad]

        def leading(tokens: list[int | None]) -> torch.Tensor:
            fillers = input_ids.new_tensor([token for token in tokens if token is not None])
            return torch.isin(input_ids[:, :-1], fillers).cumprod(dim=1).sum(dim=1, keepdim=True)

        padding = leading(certain)
        if len((leading([pad, *ends]) - padding).unique()) > 1:
            raise ValueError(
                "some rows begin with a token that may be either padding or text, so pass their "
                "attention_mask. For a processor, that is processor.steer(input_ids, scores, attention_mask)"
            )
        return (torch.arange(input_ids.shape[1], device=input_ids.device) >= padding).long()

    def masked(self, attention_mask: torch.Tensor) -> dict[str, Any]:
        """A forward's arguments for padded rows: the mask, and positions that skip the padding."""
        arguments = {"attention_mask": attention_mask}
        if self.accepts("position_ids"):
            arguments["position_ids"] = (attention_mask.cumsum(dim=-1) - 1).clamp_(min=0)
        return arguments

    def module_at(self, site: Site) -> nn.Module:
        if site.block is None:
            return self.decoder
        if site.block >= len(self.blocks):
            raise ValueError(f"block {site.block} does not exist: the model has {len(self.blocks)} blocks")
        return self.blocks[site.block]


def _is_model(module: nn.Module) -> bool:
    from transformers import PreTrainedModel  # not at the top: controls also serve engines that lack it

    return isinstance(module, PreTrainedModel)


def unwrapped(model: Any) -> Any:
    """The transformers model inside any PEFT or torch.compile wrapper."""
    modules = model.modules() if isinstance(model, nn.Module) else ()
    inner: Any = next((module for module in modules if _is_model(module)), None)
    if inner is None:
        raise TypeError(f"model must be a transformers model, got {type(model).__name__}")
    return inner


def text_stack(model: Any) -> TextStack:
    """The text stack of a decoder-only model, also inside PEFT, compiled and multimodal wrappers."""
    inner = unwrapped(model)
    name = type(inner).__name__
    if inner.config.is_encoder_decoder:
        raise ValueError(f"model must be decoder-only, but {name} is an encoder-decoder")
    if getattr(getattr(model, "active_peft_config", None), "is_prompt_learning", False):
        raise ValueError("model: PEFT prompt and prefix tuning are not supported; adapters such as LoRA are")
    config = inner.config.get_text_config(decoder=True)
    depth = getattr(config, "decoder_layers", None) or getattr(config, "num_hidden_layers", None)
    # Some models' "decoder" is their unembedding, and some count two layers in each block.
    for length in (depth, getattr(config, "num_layers", None)):
        for root in (inner.get_decoder(), inner.base_model):
            for decoder, blocks in _module_lists(root, inner):
                if len(blocks) == length:
                    return TextStack(inner, decoder, blocks, config)
    raise ValueError(f"model: found no list of {depth} blocks in {name}")


def _module_lists(module: nn.Module, owner: nn.Module) -> Iterator[tuple[nn.Module, nn.ModuleList]]:
    """Each outermost ModuleList below ``module``, with the nearest transformers model that holds it."""
    if isinstance(module, nn.ModuleList):
        yield owner, module
        return
    for child in module.children():
        yield from _module_lists(child, module if _is_model(module) else owner)


_suspended: dict[object, set[nn.Module]] = {}  # for each open block, the modules whose training it suspends
_suspended_lock = threading.RLock()


def evaluating(model: nn.Module) -> AbstractContextManager[Any]:
    """No dropout and no gradients inside the block. The last thread to leave restores each module's mode."""
    return Nested(_not_training(model), torch.no_grad())


@contextmanager
def _not_training(model: nn.Module) -> Iterator[None]:
    block = object()

    def restore() -> None:
        with _suspended_lock:
            others = (modules for key, modules in [*_suspended.items()] if key is not block)
            for module in _suspended.get(block, set()).difference(*others):
                module.training = True
            _suspended.pop(block, None)

    with finishing(restore):
        with _suspended_lock:
            held: set[nn.Module] = set().union(*_suspended.values())
            _suspended[block] = {module for module in model.modules() if module.training or module in held}
            for module in _suspended[block]:
                module.training = False
        yield


@contextmanager
def preserving(model: nn.Module) -> Iterator[None]:
    """Undo what the block does to tensors that modules keep as plain attributes.

    A few recurrent models hold their running state there instead of in a cache.
    """
    saved = [
        (slots, name, value)
        for slots in map(vars, model.modules())
        for name, value in list(slots.items())
        if value is None or (isinstance(value, torch.Tensor) and not value.requires_grad)
    ]

    def restore() -> None:
        for slots, name, value in saved:
            if value is not None or isinstance(slots.get(name), torch.Tensor):
                slots[name] = value

    with finishing(restore):
        for slots, name, value in saved:
            if value is not None:
                slots[name] = value.clone()
        yield
