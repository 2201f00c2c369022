"""A sparse autoencoder, for inference."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from steerx._support.storage import StrPath, reading
from steerx.hf.identity import check_model, identify_named
from steerx.hf.structure import Site
from steerx.ops import Latents, checks, sae_decode, sae_encode
from steerx.ops.rule import positive_int
from steerx.ops.sae.encode import check_activation
from steerx.sae import formats
from steerx.sae.normalization import NORMALIZATIONS, normalize_input
from steerx.sae.sources import open_source


class SAE(nn.Module):
    """`z = activation((normalize(x) - b_dec) @ W_enc + b_enc)` and `x_hat = z @ W_dec + b_dec`.

    `threshold`, `k` or `gate` choose the activation, as in `steerx.ops.sae_encode`. The weights are buffers,
    so `.to` moves and casts them in place.

    It computes in float32, bfloat16 or float16, and nothing is differentiable. If ``prepend_bos`` is true,
    start each text with BOS, as its training texts did.
    """

    W_enc: Tensor  # [width, size]
    W_dec: Tensor  # [size, width]
    b_enc: Tensor | None  # a gated SAE's b_mag
    b_dec: Tensor | None
    threshold: Tensor | None
    b_gate: Tensor | None
    r_mag: Tensor | None

    def __init__(
        self,
        W_enc: Tensor,
        W_dec: Tensor,
        b_enc: Tensor | None = None,
        b_dec: Tensor | None = None,
        *,
        site: Site,
        threshold: Tensor | None = None,
        k: int | None = None,
        gate: tuple[Tensor, Tensor] | None = None,
        subtract_b_dec: bool = True,
        normalize: str = "none",
        center: bool = False,
        prepend_bos: bool = True,
        model_name: str | None = None,
    ) -> None:
        super().__init__()
        check_activation(threshold, k, gate)
        b_gate, r_mag = (None, None) if gate is None else gate
        vectors = {"b_enc": b_enc, "threshold": threshold, "b_gate": b_gate, "r_mag": r_mag}
        _check_weights(W_enc, W_dec, b_dec, vectors)
        _check_kinds(bool, subtract_b_dec=subtract_b_dec, center=center, prepend_bos=prepend_bos)
        _check_kinds(Site, site=site)
        _check_kinds(str, model_name="" if model_name is None else model_name)
        if normalize not in NORMALIZATIONS:
            raise ValueError(f"normalize must be one of {', '.join(NORMALIZATIONS)}; got {normalize!r}")

        # The product is fastest with each latent's weights side by side.
        self.register_buffer("W_enc", W_enc.detach().T.contiguous().T)
        b_dec = None if b_dec is None else b_dec.to(W_dec.dtype)
        for name, tensor in {"W_dec": W_dec, "b_dec": b_dec, **vectors}.items():
            self.register_buffer(name, None if tensor is None else tensor.detach().contiguous())
        self.site = site
        self.k = None if k is None else positive_int("k", k)
        self.subtract_b_dec = subtract_b_dec
        self.normalize = normalize
        self.center = center
        self.prepend_bos = prepend_bos  # whether its training texts began with BOS
        self.model_name = model_name

    @classmethod
    def load(
        cls,
        source: StrPath,
        *,
        revision: str | None = None,
        layer: int | None = None,
        center: bool | None = None,
        norm_scale: float | None = None,
    ) -> SAE:
        """Read an SAELens, Gemma Scope or sparsify checkpoint, onto the CPU and in its own dtype.

        From the hub it downloads only that SAE's config and weights. Nothing is unpickled.

        - The activation may be ReLU, JumpReLU (also exported BatchTopK and Matryoshka), TopK or gated. Inputs
          may be normalised by `constant_norm_rescale` or `layer_norm`; Mistral-7B's published SAEs get the
          former, which their configs lack.
        - `hook_resid_pre` of block L is the output of block L - 1, and ``site`` says so.
        - An SAE that was trained on TransformerLens's centred residual gives wrong latents without
          ``center``. That is on where the config records `center_writing_weights`, and for
          `gpt2-small-res-jb`.
        - A Gemma Scope file does not record its site. Outside its `gemma-scope-...` folder it loads only with
          ``layer``, by which you say that it is a residual SAE.
        - Transcoders, other architectures, and attention, MLP and embedding sites are refused by name.

        Args:
            source: a folder, a file, or a hub id followed by the SAE's folder: "owner/repo/layers.10".
            revision: the hub repository's branch, tag or commit.
            layer: the block whose output the SAE reads, for a checkpoint that doesn't tell.
            center: whether to subtract each token's mean first. By default, if it is known to need that.
            norm_scale: what training multiplied the activations by, for `expected_average_only_in`.
        """
        options = formats.Options(layer, center, norm_scale)
        files = open_source(source, revision)
        with reading(source, "sparse autoencoder"):
            return cls(**formats.read(files, options))

    @property
    def width(self) -> int:
        return self.W_dec.shape[1]

    @property
    def size(self) -> int:
        """The number of latents."""
        return self.W_dec.shape[0]

    @property
    def activation(self) -> str:
        settings = {"topk": self.k, "jumprelu": self.threshold, "gated": self.b_gate}
        return next((name for name, setting in settings.items() if setting is not None), "relu")

    def encode(self, x: Tensor, *, capacity: int | None = None) -> Latents:
        """The active latents of `x` [..., width], which is brought to the SAE's device and dtype.

        States that are not finite in that dtype raise ValueError. Where the device must not be waited for,
        their tokens' values are NaN instead: under `torch.compile` or a CUDA graph, and on a GPU with
        `capacity`. For `capacity`, see `steerx.ops.sae_encode`.
        """
        checks.dense("x", x)
        checks.operand("x", x, (*x.shape[:-1], self.width), checks.FLOAT_DTYPES, x.device)
        x, scale, shift = normalize_input(x.detach().to(self.W_enc.device), self.normalize, self.center)
        if self.subtract_b_dec and self.b_dec is not None:
            x = x - self.b_dec
        gate = None if self.b_gate is None or self.r_mag is None else (self.b_gate, self.r_mag)
        x = x.to(self.W_enc.dtype)
        latents = sae_encode(
            x, self.W_enc, self.b_enc, threshold=self.threshold, k=self.k, gate=gate, capacity=capacity
        )
        poison = (x * 0).sum(-1, keepdim=True)  # NaN for a token that is not finite, and else 0
        if _must_not_wait(x, capacity):
            latents = replace(latents, values=latents.values + poison)
            shift = poison.float() if shift is None else shift + poison
        elif poison.any():
            raise ValueError(f"x holds NaN or infinite values, or overflowed the SAE's {x.dtype}")
        return latents if scale is None and shift is None else replace(latents, scale=scale, shift=shift)

    def decode(self, latents: Latents) -> Tensor:
        """The reconstruction [..., width] in the SAE's dtype, with the input's normalisation undone."""
        x = sae_decode(latents, self.W_dec, self.b_dec)
        x = x if latents.scale is None else x * latents.scale
        x = x if latents.shift is None else x + latents.shift
        return x.to(self.W_dec.dtype)

    def forward(self, x: Tensor) -> Tensor:
        return self.decode(self.encode(x))

    def check_model(self, model: Any, allow_transfer: bool = False) -> None:
        """Raise ValueError if the checkpoint shows that this SAE was made for another model.

        With `allow_transfer`, only the width and the layer must fit.

        A checkpoint records at most its model's name, and one model has many names. So the named model's
        weights are compared if they are on disk, and else its type and depth. With no weights to compare, hub
        names may differ only in their owner or a known alias. A folder's name is no evidence.
        """
        made_for = identify_named(self.model_name, self.width) if self.model_name else None
        check_model(
            model, made_for, what="SAE", width=self.width, sites=[self.site], allow_transfer=allow_transfer
        )

    def extra_repr(self) -> str:
        activation = self.activation + (f" {self.k}" if self.k else "")
        return f"{self.width} x {self.size}, {activation}, {self.site}, model_name={self.model_name!r}"


def _must_not_wait(x: Tensor, capacity: int | None) -> bool:
    if torch.compiler.is_compiling():
        return True
    return not x.is_cpu and (capacity is not None or (x.is_cuda and torch.cuda.is_current_stream_capturing()))


def _check_weights(
    W_enc: Tensor, W_dec: Tensor, b_dec: Tensor | None, vectors: dict[str, Tensor | None]
) -> None:
    checks.matrix("W_enc", W_enc, "width", "latents")
    width, size = W_enc.shape
    checks.dense("W_dec", W_dec)
    checks.operand("W_dec", W_dec, (size, width), checks.KERNEL_DTYPES, W_enc.device)
    checks.vectors(width, W_enc.device, b_dec=b_dec)
    checks.vectors(size, W_enc.device, **vectors)


def _check_kinds(kind: type, **settings: object) -> None:
    for name, value in settings.items():
        if not isinstance(value, kind):
            raise TypeError(f"{name} must be a {kind.__name__}, got {value!r}")
