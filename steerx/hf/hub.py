"""Telling a hub id from a path, and fetching from the Hugging Face Hub or its cache."""

from __future__ import annotations

import os
import re
from pathlib import Path

import huggingface_hub
from huggingface_hub.errors import HfHubHTTPError

from steerx._support.storage import CONTROL_FILE

_NAME = r"\w[\w.-]*"
_FILE_SUFFIXES = (".safetensors", ".gguf", ".probe", ".pt")


def cache_only(name: str | os.PathLike[str]) -> bool:
    """``local_files_only`` for a repository. Offline, the client would retry each absent file for 23 s."""
    if os.path.isdir(name):
        return False
    url = huggingface_hub.hf_hub_url(os.fspath(name), "config.json")
    try:
        huggingface_hub.get_hf_file_metadata(url)
    except Exception as error:  # the classes of a failed connection differ between versions of the client
        return not isinstance(error, HfHubHTTPError)
    return False


def is_repo_id(name: object) -> bool:
    """Some old repositories, such as gpt2, have no owner."""
    return isinstance(name, str) and bool(re.fullmatch(f"({_NAME}/)?{_NAME}", name, re.ASCII))


def is_control_id(name: str) -> bool:
    """Whether it has the form owner/name or owner/name@revision, and not that of a control's file."""
    repo_id = name.partition("@")[0]
    return is_repo_id(repo_id) and "/" in repo_id and not repo_id.lower().endswith(_FILE_SUFFIXES)


def names_hub(path: object) -> bool:
    """Whether a control is to be looked up on the hub. A mistyped name in a folder that exists is not."""
    return isinstance(path, str) and is_control_id(path) and not os.path.exists(path.partition("/")[0])


def fetch(name: str, file: str = CONTROL_FILE) -> Path:
    """The cached copy of a repository's file, brought up to date if the hub is in reach."""
    repo_id, _, revision = name.partition("@")
    offline = cache_only(repo_id)
    try:
        return Path(
            huggingface_hub.hf_hub_download(
                repo_id, file, revision=revision or None, local_files_only=offline
            )
        )
    except (FileNotFoundError, HfHubHTTPError) as error:
        status = error.response.status_code if isinstance(error, HfHubHTTPError) else None
        if offline:
            cause = "the hub is out of reach, with no copy in its cache"
        elif status in (401, 403, 404):
            cause = f"the hub has no {file} under that name, or none that you may read (hf auth login)"
        else:
            cause = f"the hub failed: {error}"
        raise FileNotFoundError(f"{name}: there is no such folder or file, and {cause}") from error
