"""Telling whether a control or an SAE was made for the model at hand.

The evidence, strongest first: samples of the weights, the type and depth, and the name. What must come back
bit for bit, a scorer or the model of a resumed run, is compared by `steerx.hf.weights.digest` as well.
"""

from __future__ import annotations

import json
import math
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import huggingface_hub
from safetensors import SafetensorError

from steerx._support.errors import TransferError
from steerx._support.folders import Folder, pinned
from steerx.hf import names, weights
from steerx.hf.structure import Site, text_stack
from steerx.ops import checks

# Rounding to bfloat16 moves a weight by up to 2**-8 of itself, and to a float16 subnormal by up to 3e-8.
_RELATIVE_TOLERANCE = 2**-7
_ABSOLUTE_TOLERANCE = 1e-7
_ADAPTER_FILE = "adapter_config.json"
_INCIDENTAL = re.compile(r"^_|name_or_path$|_version$")  # settings that tell where and by what it was saved


@dataclass(frozen=True)
class ModelIdentity:
    """What is known of a model. Other tools' files record only a part; what is missing is not compared."""

    model_type: str | None = None
    name: str | None = None  # a hub id or a folder. One model has many, so it counts only without weights
    depth: int | None = None
    fingerprint: Mapping[str, Sequence[float]] = field(default_factory=dict, repr=False, hash=False)

    def __post_init__(self) -> None:
        for name, kind in {"model_type": str, "name": str, "depth": int}.items():
            if not isinstance(getattr(self, name), kind | None):
                raise TypeError(f"{name} must be a {kind.__name__}, got {getattr(self, name)!r}")
        if self.name and os.path.isabs(self.name):
            object.__setattr__(self, "name", Folder(self.name))
        samples = {key: tuple(map(float, values)) for key, values in dict(self.fingerprint).items()}
        object.__setattr__(self, "fingerprint", samples)

    def __str__(self) -> str:
        facts = [self.model_type, self.depth and f"{self.depth} blocks"]
        known = ", ".join(fact for fact in facts if fact)
        return (self.name or "an unnamed model") + (f" ({known})" if known else "")


def summary_of(identity: ModelIdentity | None) -> dict[str, Any] | None:
    if identity is None:
        return None
    return {"name": identity.name, "type": identity.model_type, "depth": identity.depth}


def identify(model: Any) -> ModelIdentity:
    """The model's type, name and depth, with a few weights from its embeddings and three of its blocks.

    The weights are kept as numbers, since a hash would change with the dtype. Quantised matrices and LoRA
    adapters are left out, so a model stays itself when it is quantised or wrapped.
    """
    stack = text_stack(model)
    name = name_of(stack.model)
    return ModelIdentity(stack.config.model_type, name, len(stack.blocks), weights.samples_of(stack))


def name_of(model: Any) -> str | None:
    """What loads this model again. Under a PEFT adapter, the name of the bare base model does not."""
    name = pinned(model.name_or_path)
    return None if name and getattr(model, "peft_config", None) and not _holds_adapter(name) else name


def _holds_adapter(name: str) -> bool:
    if os.path.isabs(name):
        return os.path.isfile(os.path.join(name, _ADAPTER_FILE))
    with suppress(ValueError):  # it is no hub id
        return isinstance(huggingface_hub.try_to_load_from_cache(name, _ADAPTER_FILE), str)
    return False


def identify_named(name: str, width: int) -> ModelIdentity:
    """From the named model's own files, as far as they are on disk, and otherwise from the name."""
    from transformers import AutoConfig  # a control's tensors and formula need no transformers
    from transformers.utils import cached_file

    for place in names.hub_ids(name):
        with suppress(OSError, ValueError, SafetensorError):
            folder = Path(cached_file(place, "config.json", local_files_only=True) or "").parent
            config = AutoConfig.from_pretrained(folder, trust_remote_code=False).get_text_config(decoder=True)
            depth = getattr(config, "num_hidden_layers", None)
            if depth and getattr(config, "hidden_size", None) == width:
                return ModelIdentity(config.model_type, name, depth, weights.stored_samples(folder, depth))
    return ModelIdentity(names.model_type(name), name, names.depth(name, width))


def exact_identity(model: Any, tokenizer: Any) -> str:
    """A digest of all that decides what a model writes: its weights, adapters, settings and tokenizer."""
    configs = [model.config, model.generation_config, *getattr(model, "peft_config", {}).values()]
    settings = [_without_incidentals(config.to_dict()) for config in configs]
    reading = [
        tokenizer.get_vocab(),
        tokenizer.chat_template,
        tokenizer.encode("A b"),
        tokenizer.eos_token_id,
    ]
    facts = json.dumps([settings, reading], sort_keys=True, default=str)
    return weights.digest(weights.weights_of(model), facts)


def _without_incidentals(settings: Any) -> Any:
    if isinstance(settings, dict):
        return {
            str(k): _without_incidentals(v) for k, v in settings.items() if not _INCIDENTAL.search(str(k))
        }
    if isinstance(settings, set):
        return sorted(map(str, settings))
    return [*map(_without_incidentals, settings)] if isinstance(settings, list) else settings


def check_model(
    model: Any,
    made_for: ModelIdentity | None,
    *,
    what: str,
    width: int,
    sites: Sequence[Site],
    allow_transfer: bool = False,
    remedy: str = "Pass allow_transfer=True",
) -> None:
    """Raise ValueError unless ``what`` (say "probe"), of this width and at these sites, suits ``model``."""
    checks.flag("allow_transfer", allow_transfer)
    stack = text_stack(model)
    transfer, alias = allow_transfer, stack.model.config.model_type
    check_identity(identify(model), stack.width, alias, made_for, what, width, sites, transfer, remedy)


def check_identity(
    actual: ModelIdentity,
    actual_width: int,
    alias: str | None,
    made_for: ModelIdentity | None,
    what: str,
    width: int,
    sites: Sequence[Site],
    allow_transfer: bool,
    remedy: str,
) -> None:
    """`check_model`, for a model that is known by its identity and width.

    ``alias`` is the type of its multimodal wrapper, which other tools record in place of its text stack's.
    """
    mismatch = f"this {what} was made for {made_for or 'another model'}, but the model is {actual}"
    if width != actual_width:
        raise ValueError(f"{mismatch}: the {what} has width {width} and the model {actual_width}")
    for site in sites:
        if site.block is not None and site.block >= (actual.depth or 0):
            raise ValueError(f"{mismatch}: it has no block {site.block}")
    if made_for and not allow_transfer and (reason := difference(made_for, actual, alias)):
        raise TransferError(f"{mismatch}: {reason}", remedy)


def difference(first: ModelIdentity, second: ModelIdentity, alias: str | None = None) -> str | None:
    """What shows that these are two models, if anything does. ``alias`` also names the second's type."""
    kinds = first.model_type, second.model_type
    if kinds[0] and kinds[1] and kinds[0] != alias and not names.same_type(kinds[0], kinds[1]):
        return "their types differ"
    if len({first.depth, second.depth} - {None}) > 1:
        return "their depths differ"
    shared = first.fingerprint.keys() & second.fingerprint.keys()
    for key in shared:
        pairs = zip(first.fingerprint[key], second.fingerprint[key], strict=False)
        if not all(math.isclose(*p, rel_tol=_RELATIVE_TOLERANCE, abs_tol=_ABSOLUTE_TOLERANCE) for p in pairs):
            return "their weights differ"
    return names.difference(first.name, second.name) if first.name and second.name and not shared else None
