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
QUESTIONS = (
    "What is Paris like in spring?",
    "What can I see at the seaside?",
    "What is it like to live on a farm?",
)

# A chat model is asked this. Its answer begins with a prompt, or is one of the examples.
_REQUEST = "Describe a day of your summer holiday."
_SAMPLING = {"do_sample": True, "temperature": 0.6, "top_k": 20, "repetition_penalty": 1.05}
_GREEDY = {"do_sample": False, "repetition_penalty": 1.05}
_USUAL_BETA = 10  # at which the vector has its own strength, so that one option moves both controls
_WIDEST = 120  # columns; longer lines are hard to read
_RULES = 11  # the columns that a table of two takes for its lines and margins


@dataclass(frozen=True)
class Texts:
    texts: list[str]
    tokens_per_second: float  # over the whole batch


@dataclass(frozen=True)
class Demo:
    """Two ways to steer one model by the same examples."""

    model: Any
    tokenizer: Any
    gloomy: list[str]
    cheerful: list[str]
    beta: float
    tokens: int
    seed: int

    def continue_with_sasa(self, prompts: Sequence[str]) -> None:
        counts = f"{len(self.gloomy)} gloomy and {len(self.cheerful)} cheerful sentences"
        print(f"\nSASA chooses among the model's likeliest words. Fitting it on {counts} ...", flush=True)
        probe = steerx.Probe.fit(self.model, self.tokenizer, self.gloomy, self.cheerful)
        sasa = steerx.SASA(self.model, probe, beta=self.beta)
        asked = [_begun(prompt) if self.tokenizer.chat_template else prompt for prompt in prompts]
        plain, steered = (self.write(asked, processors, _SAMPLING) for processors in ([], [sasa]))
        self.show([f"{prompt} ..." for prompt in prompts], plain, steered, f"SASA, beta {self.beta:g}")

    def answer_with_a_vector(self, questions: Sequence[str]) -> None:
        print("\nA vector shifts the model's hidden states. Fitting it on the same sentences ...", flush=True)
        vector = steerx.SteeringVector.fit(
            self.model,
            self.tokenizer,
            self.gloomy,
            self.cheerful,
            prompts=_REQUEST,
            prompt_format="chat_completion",
        )
        plain = self.write(questions, [], _GREEDY)
        with vector.apply(self.model, vector.strength * self.beta / _USUAL_BETA):
            steered = self.write(questions, [], _GREEDY)
        self.show(questions, plain, steered, "a vector")

    def write(self, prompts: Sequence[Prompt], processors: list[Any], settings: dict[str, Any]) -> Texts:
        model, tokenizer = self.model, self.tokenizer
        rows = [prompt.ids for prompt in encode_prompts(model, tokenizer, prompts, None, self.tokens)]
        input_ids, mask = padded(rows, "left", model.device)
        torch.manual_seed(self.seed)
        start = time.perf_counter()
        output = model.generate(
            input_ids=input_ids,
            attention_mask=mask,
            logits_processor=processors,
            max_new_tokens=self.tokens,
            pad_token_id=tokenizer.pad_token_id,
            **settings,
        )
        new = output[:, input_ids.shape[1] :].cpu()  # the copy waits for the device
        seconds = time.perf_counter() - start
        texts = [decode_reply(tokenizer, *row).text for row in zip(rows, new.tolist(), strict=True)]
        return Texts(texts, int((new != tokenizer.pad_token_id).sum()) / seconds)

    def show(self, prompts: Sequence[str], plain: Texts, steered: Texts, method: str) -> None:
        rows = [
            [f"{prompt}\n{' '.join(text.split())}" for text in texts]
            for prompt, *texts in zip(prompts, plain.texts, steered.texts, strict=True)
        ]
        rows.append([f"{side.tokens_per_second:.1f} tokens/s" for side in (plain, steered)])
        mood = "GLOOMY" if self.beta >= 0 else "CHEERFUL"
        width = (min(shutil.get_terminal_size().columns, _WIDEST) - _RULES) // 2
        print(table(rows, ["PLAIN", f"STEERED TOWARD {mood} ({method})"], wrap=max(width, 10)), flush=True)


def run(
    model_name: str,
    prompts: Sequence[str] | None,
    questions: Sequence[str] | None,
    beta: float,
    tokens: int,
    seed: int,
    device: str | None,
) -> None:
    target = choose_device(device)
    print(f"Loading {model_name} on {target} ...", flush=True)
    model, tokenizer = load_model(model_name, target)
    if questions and not tokenizer.chat_template:
        raise ValueError(f"questions need a chat model, and {model_name} has no chat template")
    backend = steerx.build_info()["in_use"].get(str(model.device), "pytorch")
    print(f"steerx runs on its {backend} back end.")

    examples = json.loads(resources.files("steerx.demo").joinpath("examples.json").read_bytes())
    demo = Demo(model, tokenizer, examples["gloomy"], examples["cheerful"], beta, tokens, seed)
    demo.continue_with_sasa(prompts or PROMPTS)
    if tokenizer.chat_template:
        demo.answer_with_a_vector(questions or QUESTIONS)


def _begun(answer: str) -> Prompt:
    return [{"role": "user", "content": _REQUEST}, {"role": "assistant", "content": answer}]
