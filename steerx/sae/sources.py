"""The files of one checkpoint, on disk or on the Hugging Face Hub, fetched one by one as they are needed."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path, PurePath, PurePosixPath

import huggingface_hub
from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

from steerx._support import lfs
from steerx._support.storage import StrPath
from steerx.hf.hub import cache_only

_WEIGHT_FILES = ("sae_weights.safetensors", "sae.safetensors", "params.safetensors", "params.npz")
_PICKLE_SUFFIXES = (".pt", ".pth", ".pkl", ".pickle", ".bin", ".ckpt")
_FILE_SUFFIXES = (".safetensors", ".npz", ".json")  # folders have dots too: layers.10, v5_32k_layer_6.pt


@dataclass(frozen=True)
class Source:
    folder: PurePath  # an absolute path or owner/repo/...; some formats keep the layer only in its names
    weights: str | None  # the weights file, if the caller named one
    fetch: Callable[[PurePath], Path | None]  # the local copy of a file, or None if there is none
    walk: Callable[[], Iterable[PurePath]]  # the files below the folder, or in the hub's repository

    def find(self, name: str) -> Path | None:
        return self.fetch(self.folder / name)

    def require(self, name: str) -> Path:
        if path := self.find(name):
            lfs.check_file(path)
            return path
        raise self.not_found(name)

    def not_found(self, name: str) -> FileNotFoundError:
        """The error for a missing file, with the SAEs that the caller may have meant."""
        files = set(self.walk())
        if self.folder in files and self.folder.suffix in _PICKLE_SUFFIXES:
            raise _pickle(self.folder)
        folders = {file.parent for file in files if file.name in _WEIGHT_FILES}
        if self.folder in folders or self.weights or self.find("cfg.json"):
            return FileNotFoundError(f"{self.folder} has no {name}")
        if not folders:
            return FileNotFoundError(f"{self.folder} holds no SAE: none of {', '.join(_WEIGHT_FILES)}")
        nearest = sorted(folders, key=lambda other: (-len(os.path.commonpath([other, self.folder])), other))
        some = ", ".join(map(str, nearest[:3]))
        return FileNotFoundError(
            f"{self.folder} is no SAE; name one of the {len(folders)} SAEs there, such as {some}"
        )


def open_source(source: StrPath, revision: str | None) -> Source:
    if not isinstance(source, str | os.PathLike):
        raise TypeError(f"source must be a path or a hub id, got {type(source).__name__}")
    path = Path(os.path.expanduser(source))
    if path.suffix in _PICKLE_SUFFIXES and path.is_file():
        raise _pickle(source)
    if source and path.exists():
        if revision is not None:
            raise ValueError(f"revision is for hub ids, but {source} is a local path")
        return _local(Path(os.path.abspath(path)))  # not resolve(): the hub's cache links to nameless blobs
    # What can only be a mistyped path is not sent to the hub.
    if not isinstance(source, str) or source.startswith((".", "~")) or len(path.parts) < 2 or path.anchor:
        raise FileNotFoundError(f"{source} is no file or folder, and no hub id such as owner/repo/folder")
    return _hub(PurePosixPath(source), revision)


def _pickle(source: object) -> ValueError:
    return ValueError(f"{source} is a pickle, which can run code as it loads; convert it to safetensors")


def _local(path: Path) -> Source:
    folder = path if path.is_dir() else path.parent

    def fetch(file: PurePath) -> Path | None:
        return Path(file) if os.path.isfile(file) else None

    def walk() -> Iterable[PurePath]:
        return (file for depth in range(1, 5) for file in folder.glob("/".join("*" * depth)))

    return Source(folder, None if path.is_dir() or path.suffix == ".json" else path.name, fetch, walk)


def _hub(path: PurePosixPath, revision: str | None) -> Source:
    repo = "/".join(path.parts[:2])
    is_file = len(path.parts) > 2 and path.suffix in _FILE_SUFFIXES
    folder = path.parent if is_file else path
    unreachable = cache_only(repo)

    def fetch(file: PurePath) -> Path | None:
        nonlocal unreachable
        if not file.is_relative_to(repo):
            return None
        try:
            name = file.relative_to(repo).as_posix()
            return Path(
                huggingface_hub.hf_hub_download(repo, name, revision=revision, local_files_only=unreachable)
            )
        except LocalEntryNotFoundError:  # offline, where another format's files may be cached
            unreachable = True
        except EntryNotFoundError:
            pass
        return None

    def walk() -> Iterable[PurePath]:
        if unreachable:
            raise FileNotFoundError(f"{path} is not on disk or cached, and the hub is out of reach")
        return (
            PurePosixPath(repo, name) for name in huggingface_hub.list_repo_files(repo, revision=revision)
        )

    return Source(folder, path.name if is_file and path.suffix != ".json" else None, fetch, walk)
