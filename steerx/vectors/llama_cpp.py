"""llama.cpp's control vectors: GGUF files whose tensor ``direction.N`` is added to block N's output."""

from __future__ import annotations

import errno
import json
import re
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from steerx._support import storage
from steerx._support.extras import require
from steerx.hf.names import hinted_type

_ARCHITECTURE = "controlvector"
_HINT = f"{_ARCHITECTURE}.model_hint"
_NO_HINT = "unknown"  # repeng requires a hint
_METHOD = f"{_ARCHITECTURE}.method"  # EasySteer writes it, and numbers blocks as steerx does
# llama.cpp reads no metadata, but other writers use it to say where and how a vector acts. By a key's last
# part, these are the values under which a vector is still added to the blocks' outputs.
_RESIDUAL = (
    "hidden_states",
    "residual",
    "residual_stream",
    "residual_stream_post_layer",
    "resid_post",
    "l_out",
)
_ADDED = ("add", "additive", "addition", "direct")
_MEANINGS = {
    **dict.fromkeys(("component", "hook_point", "hook", "site"), _RESIDUAL),
    **dict.fromkeys(("mode", "operation", "algorithm"), _ADDED),
}
_NOT_VECTORS = ("iti", "loreft", "lm_steer")  # methods that act on attention heads, or are matrices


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
        metadata = {key: field.contents() for key, field in reader.fields.items() if "tokenizer." not in key}
    except (ValueError, IndexError, KeyError) as error:
        raise ValueError(f"it is truncated or damaged ({error})") from error
    architecture, hint = metadata.get("general.architecture"), metadata.get(_HINT)
    if architecture != _ARCHITECTURE:
        raise ValueError(f"its architecture is {architecture!r}, not {_ARCHITECTURE!r}")
    _check_meaning(metadata)
    directions = {}
    for tensor in reader.tensors:
        if tensor.tensor_type != gguf.GGMLQuantizationType.F32:
            raise ValueError(f"its tensor {tensor.name!r} is {tensor.tensor_type.name}, not F32")
        directions[block_of(tensor.name)] = torch.from_numpy(tensor.data.astype("=f4"))
    if 0 in directions and _METHOD not in metadata:
        raise ValueError(
            "it holds direction.0, which llama.cpp refuses, and is not EasySteer's, so it does not tell how "
            "its blocks are counted"
        )
    if not isinstance(hint, str | None):
        raise ValueError(f"its {_HINT} must be a text")
    return directions, hinted_type(hint) if hint and hint != _NO_HINT else None


def _check_meaning(metadata: Mapping[str, Any]) -> None:
    for key, value in _texts(metadata):
        allowed = _MEANINGS.get(key.rpartition(".")[2])
        if (allowed and value.lower() not in allowed) or (key == _METHOD and value.lower() in _NOT_VECTORS):
            raise ValueError(
                f"its {key} is {value[:50]!r}, but steerx would add its directions to the blocks' outputs"
            )


def _texts(metadata: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """The values that are texts, also inside one that is a JSON object."""
    for key, value in metadata.items():
        if isinstance(value, str) and value.startswith("{"):
            with suppress(json.JSONDecodeError):
                value = json.loads(value)
        if isinstance(value, dict):
            yield from _texts({f"{key}.{inner}": each for inner, each in value.items()})
        elif isinstance(value, str) and value:
            yield key, value
