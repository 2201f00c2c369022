"""Loading a model and its tokenizer by name, with one message for each way in which that fails."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import transformers
from safetensors import SafetensorError
from transformers import AutoConfig, AutoTokenizer
from transformers.utils import find_adapter_config_file, is_peft_available

from steerx._support import lfs
from steerx.hf.hub import cache_only

Name = str | os.PathLike[str]

_SAFELY = {
    "output_loading_info": True,
    "ignore_mismatched_sizes": True,
    "trust_remote_code": False,
    "weights_only": True,
}
_MAPPINGS = {
    transformers.AutoModelForCausalLM: transformers.MODEL_FOR_CAUSAL_LM_MAPPING,
    transformers.AutoModelForImageTextToText: transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    transformers.AutoModelForSeq2SeqLM: transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING,
    transformers.AutoModelForSequenceClassification: transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING,
}


def load_pretrained(auto_class: Any, name: Name, what: str, **options: Any) -> tuple[Any, Any]:
    """The model and tokenizer of a hub id or folder. No code that they ship is run.

    ``auto_class`` is one of transformers' Auto classes, or several: the first that knows the model's type.
    ``what`` is the kind of model, such as "sequence classifier". ``options`` go to ``from_pretrained``,
    but ``dtype`` may also be a function of the model's config.
    """
    with _loading(name, what):
        base = _adapters_base(name, cached := cache_only(name))
        where = {"local_files_only": cached or bool(base and cache_only(base))}
        config = AutoConfig.from_pretrained(base or name, trust_remote_code=False, **where)
        chosen = _class_for(auto_class, config)
        if callable(options.get("dtype")):
            options["dtype"] = options["dtype"](config)
        model, report = chosen.from_pretrained(name, adapter_kwargs={**where}, **_SAFELY, **where, **options)
        missing = {*report["missing_keys"]}
        if base:
            missing |= _untrained_under_adapter(chosen, model, base, name, where)
            model.name_or_path = os.fspath(name)  # not the base's, which a saved control would then name
    # transformers has put random numbers in the place of both.
    if report["mismatched_keys"]:
        raise ValueError(f"the weights of {name} do not have the sizes that its config.json gives")
    if missing:
        raise ValueError(
            f"{name} is not a trained {what}: its checkpoint lacks {', '.join(sorted(missing)[:3])}"
        )
    # An adapter is often saved without a tokenizer.
    has_own = not (base and os.path.isdir(name)) or any(Path(name).glob("tokenizer*"))
    return model, load_tokenizer(name if has_own else base or name)


def _class_for(auto_class: Any, config: Any) -> Any:
    for each in auto_class if isinstance(auto_class, tuple) else (auto_class,):
        if type(config) in _MAPPINGS.get(each, {type(config)}):
            return each
    raise ValueError(f"transformers has none of the type {config.model_type!r}")


def _adapters_base(name: Name, cached: bool) -> str | None:
    """The model that a PEFT adapter is for, or None if ``name`` is no adapter."""
    file = find_adapter_config_file(os.fspath(name), local_files_only=cached)
    if file is None:
        return None
    if not is_peft_available():  # transformers would leave the adapter out
        raise ImportError(f"{name} is a PEFT adapter, which needs the peft package: pip install peft")
    if Path(name, "config.json").is_file():
        return os.fspath(name)
    return str(json.loads(Path(file).read_bytes())["base_model_name_or_path"])


def _untrained_under_adapter(
    auto_class: Any, model: Any, base: str, name: Name, where: dict[str, bool]
) -> set[str]:
    """The weights that neither file holds. transformers reports only those of the adapter."""
    if base != os.fspath(name):
        missing = auto_class.from_pretrained(
            base, dtype="auto", adapter_kwargs={**where}, **_SAFELY, **where
        )[1]
        keys = {*missing["missing_keys"], *(key for key, *_ in missing["mismatched_keys"])}
    elif type(model).__name__ in (AutoConfig.from_pretrained(base).architectures or ()):
        keys = set()
    else:  # the model lies in the adapter's folder, and was saved with another head
        body = {*model.base_model.parameters()}
        keys = {key for key, weight in model.named_parameters() if weight not in body}
    saved = tuple(f"{path}." for path, part in model.named_modules() if hasattr(part, "modules_to_save"))
    return {key for key in keys if not key.startswith(saved)}


def load_tokenizer(name: Name) -> Any:
    with _loading(name, "tokenizer"):
        tokenizer = AutoTokenizer.from_pretrained(
            name, trust_remote_code=False, local_files_only=cache_only(name)
        )
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder):  # what transformers makes of no files
        raise FileNotFoundError(f"{name} has no tokenizer files; save the tokenizer beside the model")
    return tokenizer


@contextmanager
def _loading(name: Name, what: str) -> Iterator[None]:
    failure = f"cannot load the {what} {os.fspath(name)}"
    is_path = not isinstance(name, str) or os.path.isabs(name) or name.startswith((".", "~"))
    if is_path and not os.path.isdir(name):
        raise FileNotFoundError(f"{failure}: there is no such folder")
    try:
        yield
    except (ImportError, MemoryError):
        raise
    except Exception as error:  # the parsers of configs, tokenizers and weights each have their own classes
        cause = " ".join(str(error).split())
        if isinstance(error, SafetensorError):
            cause = f"its weights are truncated or damaged ({error})"
        try:
            for file in sorted(Path(name).glob("*")):
                lfs.check_file(file)
        except ValueError as pointer:
            cause = str(pointer)
        raise OSError(f"{failure}: {cause}") from error
