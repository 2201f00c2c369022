"""The output score of Arad et al. (arXiv 2505.20063): does amplifying a latent produce its tokens?"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from steerx._support.arguments import check_count, check_tokenizer, checked_number
from steerx.hf.states import read_states
from steerx.hf.structure import evaluating, text_stack
from steerx.lens import logit_lens
from steerx.sae import SAE
from steerx.saelogits.checks import checked_latents, steered_block
from steerx.saelogits.extraction import missing_bos
from steerx.text import tokens_of
from steerx.vectors import Edit, apply_edits
from steerx.vectors.formulas import add

_LENS_TOKENS = 20


def output_scores(
    model: Any,
    tokenizer: Any,
    sae: SAE,
    latents: Iterable[int],
    *,
    prompt: str = "From my experience,",
    amplification: float = 10.0,
    batch_size: int = 16,
    allow_transfer: bool = False,
) -> dict[int, float]:
    """Each latent's score, from 0 to 1: ``(1 - rank / vocabulary) * probability`` of its likeliest token.

    At the prompt's last token, the latent is raised by ``amplification`` times the strongest activation.

    The logit lens skips the layers after the SAE's, so a latent may not cause the tokens that it shows. This
    tests that, on the latent's top 20 lens tokens.
    """
    block = steered_block(model, sae, allow_transfer)
    ids = checked_latents(sae, latents)
    check_count("batch_size", batch_size, 1)
    stack = text_stack(model)
    input_ids = _prompt_ids(tokenizer, sae, prompt).to(stack.device)
    strength = checked_number("amplification", amplification) * _strongest(model, sae, input_ids)
    scores: list[float] = []
    for start in range(0, len(ids), batch_size):
        rows = sae.W_dec[ids[start : start + batch_size]].float()
        tokens = logit_lens(model, tokenizer, rows, _LENS_TOKENS).ids
        edit = Edit(block, add, (rows[:, None],))  # each row of the batch gets its own latent
        with evaluating(model), apply_edits(model, [edit], strength, positions="response", this_thread=True):
            logits = model(input_ids=input_ids.repeat(len(rows), 1), use_cache=False).logits[:, -1]
        scores += output_score(logits.float().cpu().softmax(dim=-1), tokens).tolist()
    return dict(zip(ids, scores, strict=True))


def output_score(probabilities: Tensor, tokens: Tensor) -> Tensor:
    """``[B]``, from the next token's ``probabilities [B, V]`` and the latents' own ``tokens [B, K]``."""
    best = probabilities.gather(1, tokens).amax(dim=1)
    rank = (probabilities > best[:, None]).sum(dim=1)
    return (1 - rank / probabilities.shape[1]) * best


def _prompt_ids(tokenizer: Any, sae: SAE, prompt: str) -> Tensor:
    check_tokenizer(tokenizer)
    if not isinstance(prompt, str):
        raise TypeError(f"prompt must be a str, got {type(prompt).__name__}")
    ids = tokens_of(tokenizer).encode_raw([(missing_bos(tokenizer) if sae.prepend_bos else "") + prompt])[0]
    if len(ids) < 2:  # position 0 has a huge norm
        raise ValueError(f"prompt must have at least two tokens, got {prompt!r}")
    return torch.tensor([ids])


def _strongest(model: Any, sae: SAE, input_ids: Tensor) -> float:
    """The highest activation at the last token, in the residual stream's scale."""
    latents = sae.encode(read_states(model, input_ids, torch.ones_like(input_ids), sae.site)[0, -1:])
    if not latents.counts.any():
        raise ValueError("no latent fires at the end of the output score's prompt; give another prompt")
    return float(latents.values.max()) * (1.0 if latents.scale is None else float(latents.scale))
