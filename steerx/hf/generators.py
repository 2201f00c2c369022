"""What a control that reads only text needs of the model that writes it, which may be an encoder-decoder."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from steerx._support.errors import TransferError
from steerx.hf import weights
from steerx.hf.identity import ModelIdentity, check_model, difference, identify, name_of
from steerx.hf.structure import TextStack, text_stack, unwrapped
from steerx.ops import checks


def is_encoder_decoder(model: Any) -> bool:
    return bool(unwrapped(model).config.is_encoder_decoder)


def generator_device(model: Any) -> torch.device:
    return _stack(model).device


def identify_generator(model: Any) -> ModelIdentity:
    if not is_encoder_decoder(model):
        return identify(model)
    stack = _stack(model)
    name = name_of(stack.model)
    return ModelIdentity(stack.config.model_type, name, None, weights.samples_of(stack))


def check_generator(model: Any, made_for: ModelIdentity | None, allow_transfer: bool) -> None:
    if not is_encoder_decoder(model):
        width = text_stack(model).width
        return check_model(
            model, made_for, what="control", width=width, sites=(), allow_transfer=allow_transfer
        )
    checks.flag("allow_transfer", allow_transfer)
    actual = identify_generator(model)
    if made_for and not allow_transfer and (reason := difference(made_for, actual)):
        mismatch = f"this control was made for {made_for}, but the model is {actual}"
        raise TransferError(f"{mismatch}: {reason}", "Pass allow_transfer=True")


def _stack(model: Any) -> TextStack:
    """No state of an encoder-decoder is read, so its whole decoder may count as one block."""
    if not is_encoder_decoder(model):
        return text_stack(model)
    inner = unwrapped(model)
    return TextStack(inner, inner.get_decoder(), nn.ModuleList([inner.get_decoder()]), inner.config)
