"""The demo from start to finish."""

from __future__ import annotations

import json
import shutil
import time
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import resources
from typing import Any

import torch

import steerx
from steerx._support.terminal import table
from steerx.hf.models import choose_device, load_model
from steerx.text import Prompt, decode_reply, encode_prompts, padded

PROMPTS = (
    "I opened the curtains this morning. The sky was",
    "When we reached the little town, its streets were",
    "Behind the cottage lay a garden, where the flowers were",
)

# A chat model is asked this, and its answer begins with the prompt.
_REQUEST = [{"role": "user", "content": "Describe a day of your summer holiday."}]
_SAMPLING = {"do_sample": True, "temperature": 0.6, "top_k": 20, "repetition_penalty": 1.05}
_WIDEST = 120  # columns; longer lines are hard to read
_RULES = 11  # the columns that a table of two takes for its lines and margins


@dataclass(frozen=True)
class Continuations:
    texts: list[str]
    tokens_per_second: float  # over the whole batch


def run(
    model_name: str, prompts: Sequence[str] | None, beta: float, tokens: int, seed: int, device: str | None
) -> None:
    prompts = prompts or PROMPTS
    target = choose_device(device)
    print(f"Loading {model_name} on {target} ...", flush=True)
    model, tokenizer = load_model(model_name, target)
    sasa = steerx.SASA(model, fit_probe(model, tokenizer), beta=beta)

    backend = steerx.build_info()["in_use"].get(str(model.device), "pytorch")
    print(f"Generating plain text, then steered text on the {backend} back end ...\n", flush=True)
    plain = continue_texts(model, tokenizer, prompts, [], tokens, seed)
    steered = continue_texts(model, tokenizer, prompts, [sasa], tokens, seed)
    mood = "GLOOMY" if beta >= 0 else "CHEERFUL"
    print(side_by_side(prompts, plain, steered, f"STEERED TOWARD {mood} (SASA, beta {beta:g})"))


def fit_probe(model: Any, tokenizer: Any) -> steerx.Probe:
    examples = json.loads(resources.files("steerx.demo").joinpath("examples.json").read_bytes())
    gloomy, cheerful = examples["gloomy"], examples["cheerful"]
    print(f"Fitting a probe on {len(gloomy)} gloomy and {len(cheerful)} cheerful sentences ...", flush=True)
    return steerx.Probe.fit(model, tokenizer, gloomy, cheerful)


def continue_texts(
    model: Any, tokenizer: Any, prompts: Sequence[str], processors: list[Any], tokens: int, seed: int
) -> Continuations:
    asked: list[Prompt] = [
        [*_REQUEST, {"role": "assistant", "content": prompt}] if tokenizer.chat_template else prompt
        for prompt in prompts
    ]
    rows = [prompt.ids for prompt in encode_prompts(model, tokenizer, asked, None, tokens)]
    input_ids, mask = padded(rows, "left", model.device)
    torch.manual_seed(seed)
    start = time.perf_counter()
    output = model.generate(
        input_ids=input_ids,
        attention_mask=mask,
        logits_processor=processors,
        max_new_tokens=tokens,
        pad_token_id=tokenizer.pad_token_id,
        **_SAMPLING,
    )
    new = output[:, input_ids.shape[1] :].cpu()  # the copy waits for the device
    seconds = time.perf_counter() - start
    texts = [decode_reply(tokenizer, *row).text for row in zip(rows, new.tolist(), strict=True)]
    return Continuations(texts, int((new != tokenizer.pad_token_id).sum()) / seconds)


def side_by_side(prompts: Sequence[str], plain: Continuations, steered: Continuations, heading: str) -> str:
    rows = [
        [f"{prompt} ...\n{' '.join(text.split())}" for text in texts]
        for prompt, *texts in zip(prompts, plain.texts, steered.texts, strict=True)
    ]
    rows.append([f"{side.tokens_per_second:.1f} tokens/s" for side in (plain, steered)])
    width = (min(shutil.get_terminal_size().columns, _WIDEST) - _RULES) // 2
    return table(rows, ["PLAIN", heading], wrap=max(width, 10))
