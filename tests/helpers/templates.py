"""Small chat templates with the traits of real ones, and byte tokenizers that have their tokens."""

import torch
from tokenizers import processors

from tests.helpers.models import EOS, tiny_tokenizer

_TURNS = "{% for m in messages %}BODY{% endfor %}"

TEMPLATES = {
    # As Qwen3.5: the generation prompt opens the reasoning, and a message is cut at the closing marker.
    "opens": _TURNS.replace(
        "BODY",
        "<turn>{{ m.role }}:{% if m.role == 'assistant' %}{% if loop.last %}<think>{{ m.reasoning_content }}"
        "</think>{% endif %}{{ m.content.split('</think>')[-1] }}{% else %}{{ m.content }}{% endif %}<eos>",
    )
    + "{% if add_generation_prompt %}<turn>assistant:<think>"
    "{% if enable_thinking is false %}</think>{% endif %}{% endif %}",
    # As DeepSeek R1: only the last system message is kept, and no reasoning is ever written.
    "forgets": "{{ (messages | selectattr('role', '==', 'system') | list | last or {}).content }}"
    + _TURNS.replace(
        "BODY",
        "{% if m.role == 'user' %}<user>{{ m.content }}{% elif m.role == 'assistant' %}<bot>"
        "{{ m.content.split('</think>')[-1] }}<eos>{% endif %}",
    )
    + "{% if add_generation_prompt %}<bot><think>{% endif %}",
    # As gpt-oss: the generation prompt stops in the header, and an option changes the preamble.
    "channels": "<|start|>system<|message|>Effort: {{ effort or 'medium' }}<|end|>"
    + _TURNS.replace(
        "BODY",
        "{% if m.thinking %}<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}<|end|>"
        "{% endif %}<|start|>{{ m.role }}{% if m.role == 'assistant' %}<|channel|>final{% endif %}"
        "<|message|>{{ m.content }}<|end|>",
    )
    + "{% if add_generation_prompt %}<|start|>assistant{% endif %}",
    # Markers that steerx can learn from the template alone.
    "unknown": _TURNS.replace(
        "BODY",
        "<turn>{{ m.role }}:{% if m.reasoning %}<hm>{{ m.reasoning }}<ok>{% endif %}{{ m.content }}<eos>",
    )
    + "{% if add_generation_prompt %}<turn>assistant:{% endif %}",
}
_TOKENS = {  # special ones, and added ones that are not special
    "opens": (["<turn>"], ["<think>", "</think>"]),
    "forgets": ([], ["<user>", "<bot>", "<think>", "</think>"]),
    "channels": (["<|start|>", "<|message|>", "<|end|>", "<|channel|>"], []),
    "unknown": (["<turn>"], []),
}
REPLIES = {  # the reasoning "Hm." and the answer "Yes.", as the model would write them
    "opens": "\nHm.\n</think>\n\nYes.",
    "forgets": "Hm.</think>Yes.",
    "channels": "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>Yes.",
    "unknown": "<hm>Hm.<ok>Yes.",
}


def templated(name):
    tokenizer = tiny_tokenizer()
    special, plain = _TOKENS[name]
    tokenizer.add_tokens(special, special_tokens=True)
    tokenizer.add_tokens(plain)
    tokenizer.chat_template = TEMPLATES[name]
    return tokenizer


def adding_bos(tokenizer):
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single="<eos> $A", special_tokens=[("<eos>", EOS)]
    )
    return tokenizer


def chat(*contents):
    """Messages whose roles are given by their first letter: S, U or A."""
    roles = {"S": "system", "U": "user", "A": "assistant"}
    return [{"role": roles[content[0]], "content": content} for content in contents]


def dictating(ids):
    """A logits processor under which every row writes ``ids``."""
    script = iter(ids)
    return lambda _, scores: torch.full_like(scores, -torch.inf).index_fill(
        1, torch.tensor([next(script)]), 0
    )
