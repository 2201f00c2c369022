"""Reading a checkpoint's tensors, and folding its scales into them. Nothing is unpickled."""

from collections.abc import Collection
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from steerx.ops import checks

Weights = dict[str, Tensor]

_ALIGNMENT = 64  # bytes, as torch's own tensors have
_ALIASES = {"w_enc": "W_enc", "w_dec": "W_dec", "encoder.bias": "b_enc"}


def read_weights(path: Path, extras: Collection[str]) -> Weights:
    """W_enc, W_dec, b_dec and `extras`, by SAELens's names. Any other tensor is an unknown architecture."""
    found = _read_npz(path) if path.suffix == ".npz" else _read_safetensors(path)
    weights = {_ALIASES.get(name, name): _checked(name, tensor) for name, tensor in found.items()}
    if "encoder.weight" in weights:
        weights["W_enc"] = weights.pop("encoder.weight").t()
    # For a time, SAELens saved this whether or not it was trained.
    if "scaling_factor" in weights and weights["scaling_factor"].eq(1).all():
        del weights["scaling_factor"]
    expected = {"W_enc", "W_dec", "b_dec", *extras}
    if missing := expected - weights.keys():
        raise ValueError(f"{path.name} lacks the tensors {', '.join(sorted(missing))}")
    if unknown := weights.keys() - expected:
        raise ValueError(f"the tensors {', '.join(sorted(unknown))} in {path.name} are not supported")
    encoder, decoder = (list(weights[name].shape) for name in ("W_enc", "W_dec"))
    if len(encoder) != 2 or encoder != decoder[::-1] or 0 in encoder:
        raise ValueError(f"W_enc {encoder} and W_dec {decoder} must have shapes [d, F] and [F, d]")
    return weights


def fold_decoder_norms(weights: Weights) -> None:
    """Give the decoder unit rows, and scale the latents up to match."""
    norms = torch.linalg.vector_norm(weights["W_dec"], dim=1, dtype=torch.float32)
    checks.vectors(len(norms), norms.device, b_enc=weights["b_enc"])
    _multiply(weights, W_enc=norms, b_enc=norms, W_dec=1 / norms.masked_fill(norms == 0, 1.0)[:, None])


def fold_input_scale(weights: Weights, scale: float) -> None:
    """Make an SAE that was trained on `scale * x` read and write `x`."""
    _multiply(weights, W_enc=scale, W_dec=1 / scale, b_dec=1 / scale)


def _multiply(weights: Weights, **factors: Tensor | float) -> None:
    for name, factor in factors.items():
        weights[name] = (weights[name].float() * factor).to(weights[name].dtype)


def _read_safetensors(path: Path) -> Weights:
    # Copies, since a mapped tensor would change with its file, and crash the process once that is truncated.
    return {name: _copy(name, tensor) for name, tensor in safetensors.torch.load_file(path).items()}


def _copy(name: str, tensor: Tensor) -> Tensor:
    if _ALIASES.get(name, name) == "W_enc" and tensor.ndim == 2:  # straight into the layout that `SAE` keeps
        return _clone(tensor.T).T
    return _clone(tensor)


def _clone(tensor: Tensor) -> Tensor:
    """A contiguous copy. NumPy, unlike torch, asks for huge pages, and page faults are most of the cost."""
    if not tensor.numel():
        return tensor.clone()
    memory = np.empty(tensor.nbytes + _ALIGNMENT, np.uint8)
    aligned = torch.from_numpy(memory[-memory.ctypes.data % _ALIGNMENT :][: tensor.nbytes])
    return aligned.view(tensor.dtype).view(tensor.shape).copy_(tensor)


def _read_npz(path: Path) -> Weights:
    with open(path, "rb") as file:
        try:
            with np.lib.npyio.NpzFile(file, allow_pickle=False) as arrays:
                return {name: torch.from_numpy(arrays[name]) for name in arrays.files}
        except (
            Exception
        ) as error:  # zipfile, its codecs and numpy's header parser each have their own classes
            raise ValueError(f"{path.name} is truncated or damaged ({error})") from error


def _as_stored(tensor: Tensor) -> Tensor:
    """In the order of its memory, which a reduction reads without a copy."""
    return tensor if tensor.is_contiguous() or tensor.ndim != 2 else tensor.T


def _checked(name: str, tensor: Tensor) -> Tensor:
    if tensor.dtype not in (torch.float32, torch.bfloat16, torch.float16, torch.float64):
        raise ValueError(f"the tensor {name} has the unsupported dtype {tensor.dtype}")
    # An infinite threshold turns a latent off. aminmax, unlike isfinite, needs no memory.
    extremes = torch.stack(_as_stored(tensor).aminmax()) if tensor.numel() else tensor
    if (extremes.isnan() if name == "threshold" else ~extremes.isfinite()).any():
        raise ValueError(f"the tensor {name} holds NaN or infinite values")
    return tensor.float() if tensor.dtype is torch.float64 else tensor
