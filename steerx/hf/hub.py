"""Choosing between the Hugging Face Hub and its cache."""

from __future__ import annotations

import os

import huggingface_hub
from huggingface_hub.errors import HfHubHTTPError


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
