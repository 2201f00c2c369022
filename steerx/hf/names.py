"""What a model's name implies. Other tools' files record no more than that."""

from __future__ import annotations

import os
import re

# The families that have public SAEs or vectors, by a name's stem: their model type and their owner.
_FAMILIES = {
    r"(distil)?gpt2(-medium|-large|-xl)?": ("gpt2", "openai-community"),
    r"pythia(-.*)?": ("gpt_neox", "EleutherAI"),
    r"gemma-\d+b": ("gemma", "google"),
    r"gemma-2(-\d+b)?": ("gemma2", "google"),
    r"gemma-3(-\d+[mb])?": ("gemma3_text", "google"),
    r"llama-?[23](\.\d)?(-\d+b)?": ("llama", "meta-llama"),
    r"mistral-7b.*": ("mistral", "mistralai"),
    r"qwen-?2(\.5)?(-math|-coder)?(-[\d.]+b)?": ("qwen2", "Qwen"),
    r"qwen3-[\d.]+b": ("qwen3", "Qwen"),
}
_DEPTHS = {("gpt2", 768): 12, ("distilgpt2", 768): 6}  # nothing else tells these two apart
_CHAT = re.compile(r"-(it|instruct|chat)\b")
_DECORATION = re.compile(r"^meta-|-(pt|base|hf)\b|(?<=gpt2)-small$")


def is_folder(name: str) -> bool:
    """A folder's name is its owner's choice, and says nothing of the weights in it."""
    return os.path.isdir(name) or os.path.isabs(name) or name.startswith((".", "~")) or name.count("/") > 1


def model_type(name: str) -> str | None:
    return _family(name)[0]


def depth(name: str, width: int) -> int | None:
    return None if is_folder(name) else _DEPTHS.get((_stem(name), width))


def hub_ids(name: str) -> list[str]:
    """Where a model may be cached. TransformerLens leaves out the owner, and calls gpt2 "gpt2-small"."""
    owner, bare = _family(name)[1], name.removesuffix("-small")
    return [name] if "/" in name or not owner else [bare, f"{owner}/{bare}"]


def hinted_type(hint: str) -> str:
    """What `same_type` can compare, from another tool's word for a model, such as "gptneox" or "qwen2.5"."""
    return model_type(hint) or hint


def same_type(first: str, second: str) -> bool:
    """A multimodal model's type counts as that of its text stack."""
    return len({re.sub(r"_text$|[-_]", "", kind.lower()) for kind in (first, second)}) == 1


def difference(first: str, second: str) -> str | None:
    """How two names differ, past what a model's aliases and mirrors do."""
    if is_folder(first) or is_folder(second):
        return None
    if _stem(first) != _stem(second):
        return "their names differ, and there are no weights at hand to compare"
    return None if _role(first) == _role(second) else "only one is a chat model"


def _family(name: str) -> tuple[str | None, str | None]:
    stem = "" if is_folder(name) else _stem(name)
    return next((facts for pattern, facts in _FAMILIES.items() if re.fullmatch(pattern, stem)), (None, None))


def _basename(name: str) -> str:
    return name.rpartition("/")[2].lower()


def _role(name: str) -> tuple[bool, bool]:
    """In families such as Qwen3, it is the chat model that has no suffix."""
    return bool(_CHAT.search(_basename(name))), _basename(name).endswith("-base")


def _stem(name: str) -> str:
    """What a model's aliases, mirrors and chat version share."""
    return _DECORATION.sub("", _CHAT.sub("", _basename(name))).replace("gemma-v3", "gemma-3")
