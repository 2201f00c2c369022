"""Loading a model and its tokenizer by name, with one message for each way in which that fails."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from safetensors import SafetensorError
from transformers import AutoTokenizer

Name = str | os.PathLike[str]


def load_pretrained(auto_class: Any, name: Name, what: str, **options: Any) -> tuple[Any, Any]:
    """The model and tokenizer of a hub id or folder. No code that they ship is run.

    ``what`` is the kind of model, such as "sequence classifier". ``options`` go to ``from_pretrained``.
    """
    with _loading(name, what):
        model, report = auto_class.from_pretrained(
            name,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
            trust_remote_code=False,
            weights_only=True,
            **options,
        )
    # transformers has put random numbers in the place of both.
    if report["mismatched_keys"]:
        raise ValueError(f"the weights of {name} do not have the sizes that its config.json gives")
    if report["missing_keys"]:
        missing = ", ".join(sorted(report["missing_keys"])[:3])
        raise ValueError(f"{name} is not a trained {what}: its checkpoint lacks {missing}")
    return model, load_tokenizer(name)


def load_tokenizer(name: Name) -> Any:
    with _loading(name, "tokenizer"):
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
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
    except SafetensorError as error:
        raise OSError(f"{failure}: its weights are truncated or damaged ({error})") from error
    except Exception as error:  # the parsers of configs, tokenizers and weights each have their own classes
        raise OSError(f"{failure}: {' '.join(str(error).split())}") from error
