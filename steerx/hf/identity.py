"""Telling whether a probe, vector or SAE was made for the model at hand."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn

from steerx.hf.parallel import is_sharded, whole
from steerx.hf.structure import Site, TextStack, text_stack
from steerx.ops import checks

_SAMPLES = 16  # from each matrix
_MATRICES = 8  # from each block; a mixture of experts has hundreds
_PLAIN_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_WRAPPER_NAMES = {"base_layer", "_orig_mod"}  # added to a module's path by PEFT and torch.compile
# Rounding to bfloat16 moves a weight by up to 2**-8 of itself, and to a float16 subnormal by up to 3e-8.
_RELATIVE_TOLERANCE = 2**-7
_ABSOLUTE_TOLERANCE = 1e-7


@dataclass(frozen=True)
class ModelIdentity:
    """What is known of a model. Other tools' files record only a part; what is missing is not compared."""

    model_type: str | None = None
    name: str | None = None  # for messages only: one model has many folders and aliases
    depth: int | None = None
    fingerprint: Mapping[str, Sequence[float]] = field(default_factory=dict, repr=False, hash=False)

    def __post_init__(self) -> None:
        for name, kind in {"model_type": str, "name": str, "depth": int}.items():
            if not isinstance(getattr(self, name), kind | None):
                raise TypeError(f"{name} must be a {kind.__name__}, got {getattr(self, name)!r}")
        samples = {key: tuple(map(float, values)) for key, values in dict(self.fingerprint).items()}
        object.__setattr__(self, "fingerprint", samples)

    def __str__(self) -> str:
        facts = [self.model_type, self.depth and f"{self.depth} blocks"]
        known = ", ".join(fact for fact in facts if fact)
        return (self.name or "an unnamed model") + (f" ({known})" if known else "")


def summary_of(identity: ModelIdentity | None) -> dict[str, Any] | None:
    if identity is None:
        return None
    return {"name": identity.name, "type": identity.model_type, "depth": identity.depth}


def identify(model: Any) -> ModelIdentity:
    """The model's type, name and depth, with a few weights from its embeddings and three of its blocks.

    The weights are kept as numbers, since a hash would change with the dtype. Quantised matrices and LoRA
    adapters are left out, so a model stays itself when it is quantised or wrapped.
    """
    stack = text_stack(model)
    fingerprint = {name: _sample(matrix) for name, matrix in _matrices(stack)}
    name = stack.model.name_or_path or None
    return ModelIdentity(stack.config.model_type, name, len(stack.blocks), fingerprint)


def check_model(
    model: Any,
    made_for: ModelIdentity | None,
    *,
    what: str,
    width: int,
    sites: Sequence[Site],
    allow_transfer: bool = False,
    remedy: str = "Pass allow_transfer=True",
) -> None:
    """Raise ValueError unless ``what`` (say "probe"), of this width and at these sites, suits ``model``."""
    checks.flag("allow_transfer", allow_transfer)
    stack = text_stack(model)
    actual = identify(model)
    mismatch = f"this {what} was made for {made_for or 'another model'}, but the model is {actual}"
    if width != stack.width:
        raise ValueError(f"{mismatch}: the {what} has width {width} and the model {stack.width}")
    for site in sites:
        if site.block is not None and site.block >= len(stack.blocks):
            raise ValueError(f"{mismatch}: it has no block {site.block}")
    # Other tools record a multimodal wrapper's type rather than that of its text stack.
    if (
        made_for
        and not allow_transfer
        and (reason := difference(made_for, actual, stack.model.config.model_type))
    ):
        raise ValueError(f"{mismatch}: their {reason} differ. {remedy} if that is meant")


def difference(first: ModelIdentity, second: ModelIdentity, alias: str | None = None) -> str | None:
    """What shows that these are two models, if anything does. ``alias`` also names the second's type."""
    if second.model_type is not None and first.model_type not in (None, second.model_type, alias):
        return "types"
    if len({first.depth, second.depth} - {None}) > 1:
        return "depths"
    for key in first.fingerprint.keys() & second.fingerprint.keys():
        pairs = zip(first.fingerprint[key], second.fingerprint[key], strict=False)
        if not all(math.isclose(*p, rel_tol=_RELATIVE_TOLERANCE, abs_tol=_ABSOLUTE_TOLERANCE) for p in pairs):
            return "weights"
    return None


def weights_of(root: nn.Module) -> Iterator[Tensor]:
    """Each parameter once, also those that are offloaded."""
    for path, weight in root.named_parameters():
        owner, _, name = path.rpartition(".")
        found = _offloaded_weight(root.get_submodule(owner), name) if weight.is_meta else weight
        if found is not None:
            yield found


def _matrices(stack: TextStack) -> Iterator[tuple[str, Tensor]]:
    yield from _plain_matrices(stack.model.get_input_embeddings(), "embeddings")
    depth = len(stack.blocks)
    for block in sorted({0, depth // 2, depth - 1}):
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
