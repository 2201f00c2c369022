"""A model's weights as evidence of which model it is: a few samples of them, or a digest of them all."""

from __future__ import annotations

import hashlib
import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path
from typing import Any

import safetensors
import torch
from torch import Tensor, nn

from steerx.hf.parallel import is_sharded, whole
from steerx.hf.structure import TextStack

_SAMPLES = 16  # from each matrix
_MATRICES = 8  # from each block; a mixture of experts has hundreds
_PLAIN_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_WRAPPER_NAMES = {"base_layer", "_orig_mod"}  # added to a module's path by PEFT and torch.compile
_HASHED_TOGETHER = 4  # weights, each of which may be a copy from a GPU or a disk
_STORED_EMBEDDINGS = re.compile(r"(?:.*\.)?(?:embed_tokens|embed_in|wte)\.weight")
_STORED_IN_BLOCK = re.compile(r"(?:.*\.)?(?:layers|h)\.(\d+)\.(.*)\.weight")

Samples = dict[str, list[float]]


def samples_of(stack: TextStack) -> Samples:
    """A few weights from the embeddings and from three blocks."""
    return {name: _sample(matrix) for name, matrix in _matrices(stack)}


def stored_samples(folder: Path, depth: int) -> Samples:
    """What `samples_of` would give for the checkpoint in ``folder``, as far as its tensors' names tell."""
    found = []
    for path in folder.glob("model*.safetensors"):
        with safetensors.safe_open(path, framework="pt") as file:
            for key in file.keys():  # noqa: SIM118 (it is no dict)
                inside = _STORED_IN_BLOCK.fullmatch(key)
                if _STORED_EMBEDDINGS.fullmatch(key) or (inside and int(inside[1]) in _sampled_blocks(depth)):
                    matrix = file.get_tensor(key)  # a view of the file
                    if matrix.ndim == 2 and matrix.dtype in _PLAIN_DTYPES:
                        name = f"blocks.{inside[1]}.{inside[2]}" if inside else "embeddings"
                        found.append((name, _sample(matrix)))
    counts = Counter(name for name, _ in found)  # a vision tower repeats the names
    return {name: values for name, values in found if counts[name] == 1}


def digest(weights: Iterable[Tensor], *facts: Any) -> str:
    """A hash of every byte of ``weights``, and of ``facts``, which JSON must be able to hold."""
    hashes, parts = list[str](), (part for weight in weights for part in _plain_parts(weight.detach()))
    with ThreadPoolExecutor(_HASHED_TOGETHER) as pool:
        while some := list(islice(parts, _HASHED_TOGETHER)):
            hashes += pool.map(_hash, some)
    # Sorted and nameless, since versions of transformers rename and reorder modules.
    return hashlib.sha256(json.dumps([sorted(hashes), *facts]).encode()).hexdigest()


def weights_of(root: nn.Module) -> Iterator[Tensor]:
    """Each parameter once, also those that are offloaded."""
    for path, weight in root.named_parameters():
        owner, _, name = path.rpartition(".")
        found = _offloaded_weight(root.get_submodule(owner), name) if weight.is_meta else weight
        if found is not None:
            yield found


def _plain_parts(weight: Any) -> Iterator[Tensor]:
    """A quantised weight may be a subclass that only wraps its tensors."""
    weight = whole(weight)
    if hasattr(weight, "__tensor_flatten__"):
        for name in weight.__tensor_flatten__()[0]:
            yield from _plain_parts(getattr(weight, name))
    else:
        yield weight


def _hash(weight: Tensor) -> str:
    return hashlib.sha256(weight.cpu().contiguous().view(-1).view(torch.uint8).numpy().data).hexdigest()


def _sampled_blocks(depth: int) -> list[int]:
    return sorted({0, depth // 2, depth - 1})


def _matrices(stack: TextStack) -> Iterator[tuple[str, Tensor]]:
    yield from _plain_matrices(stack.model.get_input_embeddings(), "embeddings")
    for block in _sampled_blocks(len(stack.blocks)):
        yield from islice(_plain_matrices(stack.blocks[block], f"blocks.{block}"), _MATRICES)


def _plain_matrices(root: nn.Module, prefix: str) -> Iterator[tuple[str, Tensor]]:
    for path, module in root.named_modules(prefix=prefix):
        weight = dict(module.named_parameters(recurse=False)).get("weight")
        # Quantised weights have another dtype, or are of a subclass.
        plain = type(weight) is nn.Parameter or is_sharded(weight)
        if (
            weight is None
            or not plain
            or weight.ndim != 2
            or weight.dtype not in _PLAIN_DTYPES
            or "lora_" in path
        ):
            continue
        matrix = _offloaded_weight(module) if weight.is_meta else whole(weight.detach())
        if matrix is not None:
            yield ".".join(part for part in path.split(".") if part not in _WRAPPER_NAMES), matrix


def _offloaded_weight(module: nn.Module, name: str = "weight") -> Tensor | None:
    """The copy that accelerate keeps in memory or on disk, read without moving it into the model."""
    hook = getattr(module, "_hf_hook", None)
    for part in getattr(hook, "hooks", [hook]):
        if getattr(part, "weights_map", None) is not None:
            weight: Tensor = part.weights_map[name]
            return weight
    return None


def _sample(matrix: Tensor) -> list[float]:
    # Only the first rows are read, since resizing the embeddings keeps those.
    steps = torch.arange(_SAMPLES, device=matrix.device)
    rows, columns = 4 * steps % matrix.shape[0], steps * matrix.shape[1] // _SAMPLES
    return matrix.detach()[rows, columns].float().nan_to_num().tolist()
