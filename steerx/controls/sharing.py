"""Putting a saved control on the Hugging Face Hub."""

from __future__ import annotations

import tempfile
import warnings
from pathlib import Path
from typing import Any

from huggingface_hub import CommitOperationAdd, HfApi

from steerx._support import storage
from steerx._support.folders import Folder
from steerx.controls.card import MARK, card
from steerx.controls.kinds import class_of, description_of
from steerx.controls.loading import file_of, read
from steerx.controls.state import State
from steerx.hf import names
from steerx.hf.hub import is_control_id, is_repo_id
from steerx.ops import checks
from steerx.text.chat import check_optional_text

_CARD_FILE = "README.md"


def push(
    path: storage.StrPath,
    repo_id: str,
    *,
    description: str | None = None,
    base_model: str | None = None,
    private: bool = True,
    token: str | None = None,
) -> str:
    """`Control.push_to_hub` for the control at ``path``. No model is needed."""
    if not (is_repo_id(repo_id) and is_control_id(repo_id)):
        raise ValueError(f"a hub id is owner/name, without a file's suffix; got {repo_id!r}")
    if base_model is not None and not is_repo_id(base_model):
        raise ValueError(f"the base model must be a hub id, got {base_model!r}")
    check_optional_text("description", description)
    checks.flag("private", private)
    with tempfile.TemporaryDirectory() as scratch:
        found = _write_public(file_of(path), Path(scratch, storage.CONTROL_FILE), base_model)
        files = {storage.CONTROL_FILE: Path(scratch, storage.CONTROL_FILE).read_bytes()}
        hub = HfApi(token=token, library_name="steerx")
        url = hub.create_repo(repo_id, private=private, exist_ok=True)
        if not hub.file_exists(repo_id, _CARD_FILE) or (
            MARK.encode() in Path(hub.hf_hub_download(repo_id, _CARD_FILE, cache_dir=scratch)).read_bytes()
        ):
            files[_CARD_FILE] = card(repo_id, found, description).encode()
    additions = [CommitOperationAdd(name, content) for name, content in files.items()]
    hub.create_commit(repo_id, additions, commit_message="Upload a steerx control")
    return str(url)


def _write_public(file: Path, copy: Path, base_model: str | None) -> dict[str, Any]:
    """Copy the control without the folders that it names, and describe the copy."""
    with storage.reading(file, "control"):
        kind, state = read(file)
        is_own = file.is_file() and storage.is_safetensors(file)
        version = storage.read_header(file)["format_version"] if is_own else class_of(kind).format_version
        settings = _public(state.settings, base_model)
        found = description_of(kind, State(state.tensors, settings))
    storage.save(copy, kind, version, state.tensors, {**settings, storage.DESCRIPTION: found})
    if (scorer := found["settings"].get("scorer")) and not scorer["name"]:
        warnings.warn(
            "the control's scorer is not on the hub, so whoever loads it must pass scorer=", stacklevel=4
        )
    return found


def _public(value: Any, base_model: str | None) -> Any:
    if isinstance(value, list | tuple):
        return [_public(each, base_model) for each in value]
    if not isinstance(value, dict):
        return None if isinstance(value, Folder) else value
    # A scorer's probe was made for the scorer's model, not for the one that is steered.
    inner = None if value.get("scorer") else base_model
    public = {key: _public(each, inner) for key, each in value.items()}
    # Files of steerx 0.1 and of other tools hold a model's folder as plain text.
    for owner in (public[key] for key in ("identity", "scorer") if isinstance(public.get(key), dict)):
        if isinstance(owner.get("name"), str) and names.is_folder(owner["name"]):
            owner["name"] = None
        if "relative" in owner:
            owner["relative"] = None
    if base_model and "identity" in public:
        public["identity"] = {**(public["identity"] or {}), "name": base_model}
    return public
