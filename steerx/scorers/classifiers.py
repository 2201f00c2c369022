"""Loading sequence classifiers, and running them on many texts of different lengths."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForSequenceClassification

from steerx.candidates.routes import trial
from steerx.hf.intercept import intercepting
from steerx.hf.linears import fast_linears
from steerx.hf.loading import Name, load_pretrained
from steerx.hf.states import FINAL_NORM, read_states
from steerx.hf.structure import Site, TextStack, evaluating, text_stack

_MAX_TOKENS = 8192  # in one forward, which bounds its memory
_MAX_CPU_TOKENS = 2048  # so that the activations stay in the processor's cache
_MAX_PADDING = 64  # a forward's fixed cost on a CPU, in tokens
_NO_LIMIT = 10**9  # tokenizers without a limit give a huge one


@dataclass(frozen=True, eq=False)
class CausalHead:
    """A score that is a function of a causal model's state at the last token, so a KV cache can serve it."""

    stack: TextStack
    site: Site
    read: Callable[[Tensor], Tensor]  # [..., H] -> [..., outputs]
    unread: tuple[int, ...]  # tokens that leave the score of the text before them


def load_classifier(name: Name, device: torch.device | None, **options: Any) -> tuple[Any, Any]:
    model, tokenizer = load_pretrained(
        AutoModelForSequenceClassification, name, "sequence classifier", **options
    )
    return model.to(device), tokenizer


def token_limit(model: Any, tokenizer: Any) -> int | None:
    """The longest input, special tokens included."""
    limits = [
        tokenizer.model_max_length,
        getattr(model.config.get_text_config(), "max_position_embeddings", None),
    ]
    for name, module in model.named_modules():
        # RoBERTa's positions start after the padding's.
        if name.endswith("position_embeddings") and getattr(module, "padding_idx", None) is not None:
            limits.append(module.num_embeddings - module.padding_idx - 1)
    return min((int(limit) for limit in limits if limit and 0 < limit < _NO_LIMIT), default=None)


def causal_head(model: Any) -> CausalHead | None:
    """The classifier as a head on its last token, if a trial shows that it is one."""
    score = getattr(model, "score", None)
    if not isinstance(score, nn.Module) or model.config.is_encoder_decoder:
        return None
    stack = text_stack(model)
    if trial(stack).route == "recomputed":
        return None
    pad = stack.config.pad_token_id
    head = CausalHead(stack, FINAL_NORM, score, () if pad is None else (pad,))
    sample = [[token for token in range(4, 9) if token != pad]]
    same = torch.allclose(head_outputs(head, sample), classify(model, sample, False), rtol=0.05, atol=1e-2)
    return head if same else None


def ignores_padding(model: Any, text: Sequence[int]) -> bool:
    """Whether masked padding on the right leaves the logits as they are. Convolutions, for one, see it."""
    texts = [text, text[: len(text) // 2 + 1]]
    padded, alone = (classify(model, texts, pads) for pads in (True, False))
    tolerance = 1e-3 if model.dtype in (torch.float32, torch.float64) else 0.05
    return bool((padded - alone).norm() <= tolerance * alone.norm())


def classify(model: Any, texts: Sequence[Sequence[int]], pads: bool) -> Tensor:
    """Logits ``[N, labels]`` of token lists. Unless it ``pads``, only equal lengths share a forward."""
    pad = model.config.get_text_config().pad_token_id

    def forward(ids: Tensor) -> Tensor:
        mask = ids >= 0
        output = model(input_ids=ids.where(mask, pad or 0), attention_mask=mask.long(), return_dict=True)
        if output.logits.ndim != 2:
            raise TypeError(f"{type(model).__name__} is not a sequence classifier: it scores each token")
        return output.logits

    return _in_chunks(model, texts, forward, pads, singly=pad is None)


def head_outputs(head: CausalHead, texts: Sequence[Sequence[int]]) -> Tensor:
    """The outputs ``[N, outputs]`` of token lists, each read from scratch."""

    def forward(ids: Tensor) -> Tensor:
        states = read_states(head.stack.model, ids.clamp(min=0), ids >= 0, head.site)
        counts = (ids >= 0) & ~torch.isin(ids, ids.new_tensor(head.unread))
        last = (counts * torch.arange(ids.shape[1], device=ids.device)).argmax(dim=1).to(states.device)
        return head.read(states[torch.arange(len(ids), device=states.device), last])

    return _in_chunks(head.stack.model, texts, forward, pads=True)


def _in_chunks(
    model: Any,
    texts: Sequence[Sequence[int]],
    forward: Callable[[Tensor], Tensor],
    pads: bool,
    singly: bool = False,
) -> Tensor:
    """``forward`` on chunks of similar lengths, padded with -1. Float32 results, in the texts' order."""
    device = torch.device("cpu") if model.device.type == "meta" else model.device
    order = sorted(range(len(texts)), key=lambda index: -len(texts[index]))
    rows = [torch.tensor(texts[index], device="cpu") for index in order]
    chunks = ([row] for row in rows) if singly else _chunks(rows, device.type == "cpu", pads)
    with evaluating(model), intercepting(fast_linears(model)):
        parts = [forward(pad_sequence(chunk, True, padding_value=-1).to(device)).float() for chunk in chunks]
    return torch.cat(parts)[torch.tensor(order, device="cpu").argsort()]


def _chunks(rows: list[Tensor], on_cpu: bool, pads: bool) -> Iterator[list[Tensor]]:
    """Runs of ``rows``, which come longest first."""
    max_tokens, max_padding = (_MAX_CPU_TOKENS, _MAX_PADDING) if on_cpu else (_MAX_TOKENS, _MAX_TOKENS)
    chunk: list[Tensor] = []
    padding = 0
    for row in rows:
        if chunk:
            padding += len(chunk[0]) - len(row)
            if padding > (max_padding if pads else 0) or (len(chunk) + 1) * len(chunk[0]) > max_tokens:
                yield chunk
                chunk, padding = [], 0
        chunk.append(row)
    yield chunk
