"""llama.cpp's control vectors: GGUF files whose tensor ``direction.N`` is added to block N's output."""

from __future__ import annotations

import errno
import re
import tempfile
from collections.abc import Mapping
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from steerx._support import storage
from steerx._support.extras import require

_ARCHITECTURE = "controlvector"
_HINT = f"{_ARCHITECTURE}.model_hint"
_NO_HINT = "unknown"  # repeng requires a hint


def named(directions: Mapping[int, Tensor]) -> dict[str, Tensor]:
    return {f"direction.{block}": direction for block, direction in directions.items()}


def block_of(name: str) -> int:
    found = re.fullmatch(r"direction\.(0|[1-9][0-9]*)", name)
    if found is None:
        raise ValueError(f"its tensor {name!r} is not named direction.N")
    return int(found[1])


def write(path: storage.StrPath, directions: Mapping[int, Tensor], model_type: str | None) -> None:
    if 0 in directions:
        raise ValueError(
            "llama.cpp cannot steer block 0, so a GGUF file cannot hold it: leave that block out"
        )
    with storage.writing(path):
        content = _content(directions, model_type)
    storage.write_atomically(path, content)


def _content(directions: Mapping[int, Tensor], model_type: str | None) -> bytes:
    gguf = require("gguf", "gguf")
    with tempfile.TemporaryDirectory() as folder:  # the writer takes only a path, and is not atomic
        scratch = Path(folder) / "vector.gguf"
        with closing(gguf.GGUFWriter(scratch, _ARCHITECTURE)) as writer:
            writer.add_string(_HINT, model_type or _NO_HINT)
            writer.add_uint32(f"{_ARCHITECTURE}.layer_count", len(directions))
            for name, direction in named(directions).items():
                writer.add_tensor(name, direction.numpy())
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_tensors_to_file()
        # numpy's tofile, which writes the tensors, does not report a failure to flush them.
        with suppress(ValueError):
            written = read(scratch)[0]
            if all(torch.equal(written[block], direction) for block, direction in directions.items()):
                return scratch.read_bytes()
    raise OSError(errno.ENOSPC, f"No space left in {tempfile.gettempdir()} for a temporary copy")


def read(path: storage.StrPath) -> tuple[dict[int, Tensor], str | None]:
    """The directions, and the model type that the file hints at."""
    gguf = require("gguf", "gguf")

    class Reader(gguf.GGUFReader):  # type: ignore[name-defined]
        # The stock one reads nothing past the end and goes on, for as long as a damaged count says.
        def _get(self, offset: int, dtype: Any, count: int = 1, *args: Any, **kwargs: Any) -> Any:
            values = super()._get(offset, dtype, count, *args, **kwargs)
            if len(values) != count:
                raise ValueError("it ends too soon")
            return values

    try:
        reader = Reader(path)
        architecture, hint = (_text(reader, key) for key in ("general.architecture", _HINT))
    except (ValueError, IndexError, KeyError) as error:
        raise ValueError(f"it is truncated or damaged ({error})") from error
    if architecture != _ARCHITECTURE:
        raise ValueError(f"its architecture is {architecture!r}, not {_ARCHITECTURE!r}")
    directions = {}
    for tensor in reader.tensors:
        if tensor.tensor_type != gguf.GGMLQuantizationType.F32:
            raise ValueError(f"its tensor {tensor.name!r} is {tensor.tensor_type.name}, not F32")
        directions[block_of(tensor.name)] = torch.from_numpy(tensor.data.astype("=f4"))
    if 0 in directions:
        raise ValueError(
            "it holds direction.0, which llama.cpp refuses, so its blocks are counted another way"
        )
    return directions, None if hint == _NO_HINT else hint or None


def _text(reader: Any, key: str) -> Any:
    field = reader.get_field(key)
    return None if field is None else field.contents()
