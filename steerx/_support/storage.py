"""steerx's file format: safetensors, whose metadata holds a kind, a format version and settings as JSON."""

from __future__ import annotations

import json
import os
import secrets
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_type_hints

import safetensors

from steerx._support import folders, lfs
from steerx._support.errors import TransferError

if TYPE_CHECKING:
    from torch import Tensor

StrPath = str | os.PathLike[str]

CONTROL_FILE = "control.safetensors"  # a control's name inside a folder
DESCRIPTION = "steerx_description"  # in a header: what `describe` gives, so that showing it needs no torch
BARE_TENSOR_ADVICE = (
    "A bare tensor does not say which block it is for: make a vector of it with "
    "steerx.SteeringVector({block: torch.load(path)}), and save that"
)

_METADATA_KEY = "steerx"
_FOLDERS = "relative_folders"  # the header's list of the settings that are folders


def save(
    path: StrPath, kind: str, version: int, tensors: Mapping[str, Tensor], settings: Mapping[str, Any]
) -> None:
    """Write one file at exactly ``path``, atomically. A `Folder` in the settings is kept relative to it."""
    from safetensors.torch import save as serialised  # reading a header needs no torch

    places: list[folders.Place] = []
    entries = folders.made_relative(dict(settings), Path(path).resolve().parent, places)
    entries |= {_FOLDERS: places} if places else {}
    header = json.dumps({"kind": kind, "format_version": version, **entries}, allow_nan=False)
    plain = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    write_atomically(path, serialised(plain, metadata={_METADATA_KEY: header}))


def load(path: StrPath, kind: str, version: int) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The tensors and settings of a ``kind`` file no newer than ``version``. Call it inside `reading`."""
    with safetensors.safe_open(path, framework="pt") as file:
        settings = _header(file, path)
        if settings["kind"] != kind:
            raise ValueError(f"it holds a {settings['kind']}")
        check_version(settings["format_version"], version)
        settings.pop(DESCRIPTION, None)
        names = file.keys()
        return {name: file.get_tensor(name).clone() for name in names}, settings  # not views of the file


def kind_of(path: StrPath) -> Any:
    return read_header(path)["kind"]


def read_header(path: StrPath) -> Any:
    with safetensors.safe_open(path, framework="numpy") as file:
        return _header(file, path)


def _header(file: Any, path: StrPath) -> Any:
    metadata = file.metadata() or {}
    if _METADATA_KEY not in metadata:
        raise ValueError("it is a safetensors file that steerx did not write")
    header = json.loads(metadata[_METADATA_KEY])
    if not isinstance(header, dict):
        raise ValueError("its settings are damaged")
    folders.make_absolute(header, Path(path).resolve().parent, header.pop(_FOLDERS, []))
    return header


def control_file(path: StrPath, create: bool = False) -> StrPath:
    """``path``, or the control's file inside it if it is a folder. ``create`` makes a folder "name/"."""
    if create and os.fspath(path).endswith(("/", os.sep)):
        os.makedirs(path, exist_ok=True)
    return Path(path, CONTROL_FILE) if os.path.isdir(path) else path


def check_fields(record: Any) -> None:
    """Raise unless each field of a dataclass that was read from a file has the type it is declared with."""
    for name, kind in get_type_hints(type(record)).items():
        if not isinstance(getattr(record, name), kind):
            raise TypeError(f"{name} must not be {getattr(record, name)!r:.80}")


def json_object(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path.name} is not valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise ValueError(f"{path.name} must hold a JSON object")
    return content


def check_version(found: object, newest: int) -> None:
    if type(found) is not int or found < 1:
        raise ValueError(f"format_version must be a whole number from 1 up, got {found!r}")
    if found > newest:
        raise ValueError(
            f"its format_version is {found} and this steerx reads up to {newest}; upgrade steerx"
        )


def is_safetensors(path: StrPath) -> bool:
    """Whether the file begins as safetensors do: a little-endian 64-bit length, then a JSON object."""
    with open(path, "rb") as file:
        return file.read(9)[4:] == b"\0\0\0\0{"


def is_gguf(path: StrPath) -> bool:
    with open(path, "rb") as file:
        return file.read(4) == b"GGUF"


@contextmanager
def reading(path: StrPath, kind: str) -> Iterator[None]:
    """Turn whatever a bad file's content raises inside the block into one ValueError that names the file."""
    failure = f"cannot load a {kind} from {os.fspath(path)}"
    try:
        lfs.check_file(control_file(path))
        yield
    except TransferError as error:
        raise TransferError(f"{failure}: {error.problem}", error.remedy) from error
    except KeyError as error:
        raise ValueError(f"{failure}: it lacks the entry {error}") from error
    except safetensors.SafetensorError as error:
        raise ValueError(f"{failure}: its tensors are truncated or damaged ({error})") from error
    except (ValueError, TypeError, OverflowError, RecursionError) as error:
        raise ValueError(f"{failure}: {error}") from error


def write_atomically(path: StrPath, content: bytes) -> None:
    """Leave ``path`` with either its old content or all of the new, whenever the process stops."""
    target = Path(path).resolve()  # write through a symbolic link rather than replace it
    if target.exists() and not (target.is_file() or target.is_dir()):
        raise OSError(f"{os.fspath(path)} is a device, pipe or socket, which saving would replace by a file")
    temporary = target.parent / f".{secrets.token_hex(8)}.tmp"
    try:
        with writing(path):
            with open(temporary, "xb") as file:  # not tempfile, whose files ignore the umask
                with suppress(OSError):  # there may be no old file, or no permissions on this file system
                    shutil.copymode(target, temporary)
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            os.replace(temporary, target)
    finally:
        with suppress(OSError):
            temporary.unlink()


@contextmanager
def writing(path: StrPath) -> Iterator[None]:
    """Make an OSError inside the block name ``path``, not a temporary file."""
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), os.fspath(path)) from error
