"""Finding the text stack of a language model, and naming places in it."""

from __future__ import annotations

import inspect
import threading
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, get_args

import torch
from torch import nn
from transformers import PreTrainedModel

from steerx.hf.intercept import Handler, intercepting, is_compiled, uncompiled

SiteKind = Literal["block_input", "block_output", "final_norm"]


@dataclass(frozen=True)
class Site:
    """A place in the residual stream. Blocks count from zero; ``final_norm`` is that norm's output."""

    kind: SiteKind
    block: int | None = None

    def __post_init__(self) -> None:
        if self.kind not in get_args(SiteKind):
            raise ValueError(f"site kind must be one of {get_args(SiteKind)}, got {self.kind!r}")
        if self.kind == "final_norm":
            if self.block is not None:
                raise ValueError("the site final_norm takes no block")
        elif type(self.block) is not int or self.block < 0:
            raise ValueError(f"the site {self.kind} needs a block from 0 up, got {self.block!r}")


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
    def _compiled(self) -> bool:
        return is_compiled(self.model)

    @contextmanager
    def running(self, handlers: Iterable[tuple[nn.Module, Handler]]) -> Iterator[None]:
        """A block in which this thread's forwards go through ``handlers``."""
        with uncompiled() if self._compiled else nullcontext(), intercepting(handlers):
            yield

    def mask_of(self, input_ids: torch.Tensor) -> torch.Tensor:
        """The attention mask of rows that came without one: leading pad or EOS tokens are padding.

        Where such a token may also be a BOS, as many as every row begins with are text.
        """
        special = getattr(self.model, "generation_config", None) or self.config
        pad, ends = special.pad_token_id, special.eos_token_id
        ends = ends if isinstance(ends, list) else [ends]
        fillers = input_ids.new_tensor([token for token in (pad, *ends) if token is not None])
        leading = torch.isin(input_ids[:, :-1], fillers).cumprod(dim=1).sum(dim=1, keepdim=True)
        if len(input_ids) and pad in (None, special.bos_token_id, *ends):
            leading = leading - leading.min()
        return (torch.arange(input_ids.shape[1], device=input_ids.device) >= leading).long()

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


def unwrapped(model: Any) -> Any:
    """The transformers model inside any PEFT or torch.compile wrapper."""
    modules = model.modules() if isinstance(model, nn.Module) else ()
    inner: Any = next((module for module in modules if isinstance(module, PreTrainedModel)), None)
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
    for decoder, blocks in _module_lists(inner.get_decoder(), inner):
        if len(blocks) == depth:
            return TextStack(inner, decoder, blocks, config)
    raise ValueError(f"model: found no list of {depth} blocks in {name}")


def _module_lists(module: nn.Module, owner: nn.Module) -> Iterator[tuple[nn.Module, nn.ModuleList]]:
    """Each outermost ModuleList below ``module``, with the nearest transformers model that holds it."""
    if isinstance(module, nn.ModuleList):
        yield owner, module
        return
    for child in module.children():
        yield from _module_lists(child, module if isinstance(module, PreTrainedModel) else owner)


_evaluating: Counter[nn.Module] = Counter()  # modules whose training mode is suspended, by how many blocks
_evaluating_lock = threading.Lock()


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """No dropout and no gradients inside the block. The last thread to leave restores each module's mode."""
    with _evaluating_lock:
        suspended = [module for module in model.modules() if module.training or module in _evaluating]
        _evaluating.update(suspended)
        for module in suspended:
            module.training = False
    try:
        with torch.no_grad():
            yield
    finally:
        with _evaluating_lock:
            _evaluating.subtract(suspended)
            for module in suspended:
                if not _evaluating[module]:
                    module.training = True
                    del _evaluating[module]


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
    for slots, name, value in saved:
        if value is not None:
            slots[name] = value.clone()
    try:
        yield
    finally:
        for slots, name, value in saved:
            if value is not None or isinstance(slots.get(name), torch.Tensor):
                slots[name] = value
