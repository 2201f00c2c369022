"""A local transformers chat model as the judge."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from transformers import AutoModelForCausalLM

from steerx._support.arguments import check_count
from steerx.hf.loading import load_pretrained
from steerx.hf.models import choose_device
from steerx.hf.structure import evaluating, text_stack
from steerx.hooks.edits import unedited
from steerx.saelogits.candidates import Candidate
from steerx.saelogits.checks import is_model_name
from steerx.saelogits.judges.prompting import consult
from steerx.saelogits.judging import Verdict
from steerx.text import Chat, checked_conversation, decode_reply, padded


class ChatJudge:
    """Asks a chat model, greedily: a hub id, a folder, or a loaded model with its ``tokenizer``.

    A hub id or folder is loaded onto ``device``, by default the best available.
    """

    def __init__(
        self, model: Any, tokenizer: Any = None, *, max_new_tokens: int = 256, device: Any = None
    ) -> None:
        check_count("max_new_tokens", max_new_tokens, 1)
        if is_model_name(model, tokenizer):
            model, tokenizer = load_pretrained(AutoModelForCausalLM, model, "chat model")
            model.to(choose_device(device))
        self.model, self.tokenizer = model, tokenizer
        self.max_new_tokens = max_new_tokens
        self._stack = text_stack(self.model)
        if not self.tokenizer.chat_template:
            raise ValueError("a ChatJudge needs a chat model, but this tokenizer has no chat template")

    def __call__(self, concept: str, candidates: Sequence[Candidate], exclude: Sequence[str] = ()) -> Verdict:
        return consult(self.ask, concept, candidates, exclude)

    def ask(self, prompt: str) -> str:
        """The reply to one user message."""
        chat = Chat(self.tokenizer, {"enable_thinking": False})
        ids = chat.encode(checked_conversation("the question", [{"role": "user", "content": prompt}]))
        input_ids, mask = padded([ids], "left", self._stack.device)
        length, limit = len(ids), self._stack.max_positions
        if limit is not None and length + self.max_new_tokens > limit:
            raise ValueError(
                f"the judge reads {limit} tokens, but the question has {length} and max_new_tokens is "
                f"{self.max_new_tokens}; give it fewer candidates with top="
            )
        with evaluating(self.model), unedited():  # the judge may be the model that is being steered
            output = self.model.generate(
                input_ids=input_ids, attention_mask=mask, max_new_tokens=self.max_new_tokens, do_sample=False
            )
        return decode_reply(self.tokenizer, ids, output[0, length:].tolist()).text
