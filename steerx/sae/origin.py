"""Whether an SAE was made for a model, when all that its checkpoint records is a name.

One model has many names, so a different name alone proves nothing. A model is refused only for what the name
implies: its type, its depth, or whether it is the chat version.
"""

from __future__ import annotations

import os
import re
import warnings
from typing import Any

from transformers import AutoConfig

from steerx.hf.identity import ModelIdentity, check_model
from steerx.hf.structure import Site, text_stack

# The model types of the families that have public SAEs, by a name's stem.
_TYPES = {
    r"(distil)?gpt2(-medium|-large|-xl)?": "gpt2",
    r"pythia-[\d.]+[mb].*": "gpt_neox",
    r"gemma-\d+b": "gemma",
    r"gemma-2-\d+b": "gemma2",
    r"gemma-3-\d+[mb]": "gemma3_text",
    r"llama-[23](\.\d)?-\d+b": "llama",
    r"mistral-7b.*": "mistral",
    r"qwen2(\.5)?-[\d.]+b": "qwen2",
    r"qwen3-[\d.]+b": "qwen3",
}
_DEPTHS = {("gpt2", 768): 12, ("distilgpt2", 768): 6}  # nothing else tells these two apart
_CHAT = re.compile(r"-(it|instruct|chat)\b")
_DECORATION = re.compile(r"^meta-|-(pt|base|hf)\b|(?<=gpt2)-small$")


def check(model: Any, name: str | None, width: int, site: Site, allow_transfer: bool) -> None:
    made_for = _identity(name, width) if name else None
    check_model(model, made_for, what="SAE", width=width, sites=[site], allow_transfer=allow_transfer)
    actual = text_stack(model).model.name_or_path
    # A folder's name is its owner's choice, and says nothing of the weights in it.
    if allow_transfer or not name or not actual or _is_folder(name) or _is_folder(actual):
        return
    mismatch = f"this SAE was made for {name}, but the model is {actual}"
    if _stem(name) != _stem(actual):
        warnings.warn(f"{mismatch}. Pass allow_transfer=True if that is meant", stacklevel=3)
    elif _is_chat(name) != _is_chat(actual) or _is_marked_base(name) != _is_marked_base(actual):
        raise ValueError(f"{mismatch}: only one is a chat model. Pass allow_transfer=True if that is meant")


def _identity(name: str, width: int) -> ModelIdentity:
    """From the model's own config, where that is on disk, and otherwise from the name."""
    try:
        config = AutoConfig.from_pretrained(name, local_files_only=True, trust_remote_code=False)
        text = config.get_text_config(decoder=True)
        if getattr(text, "hidden_size", None) == width:
            return ModelIdentity(text.model_type, name, getattr(text, "num_hidden_layers", None))
    except (OSError, ValueError):
        pass
    stem = "" if _is_folder(name) else _stem(name)
    model_type = next((kind for pattern, kind in _TYPES.items() if re.fullmatch(pattern, stem)), None)
    return ModelIdentity(model_type, name, _DEPTHS.get((stem, width)))


def _is_folder(name: str) -> bool:
    return os.path.isdir(name) or os.path.isabs(name) or name.startswith(".") or name.count("/") > 1


def _basename(name: str) -> str:
    return name.rpartition("/")[2].lower()


def _is_chat(name: str) -> bool:
    return bool(_CHAT.search(_basename(name)))


def _is_marked_base(name: str) -> bool:
    """In families such as Qwen3, it is the chat model that has no suffix."""
    return _basename(name).endswith("-base")


def _stem(name: str) -> str:
    """What a model's aliases, mirrors and chat version share."""
    return _DECORATION.sub("", _CHAT.sub("", _basename(name))).replace("gemma-v3", "gemma-3")
