"""From prompts and conversations to token ids, and from replies back to text."""

from steerx.text.chat import Chat, Message, TemplateOptions, checked_conversation, with_system
from steerx.text.parsing import parse_prompt
from steerx.text.prompts import Encoded, Prompt, encode_prompts, padded
from steerx.text.replies import Part, Reply, ReplyDecoder, decode_reply, token_texts
from steerx.text.tokens import Tokens, tokens_of

__all__ = [
    "Chat",
    "Encoded",
    "Message",
    "Part",
    "Prompt",
    "Reply",
    "ReplyDecoder",
    "TemplateOptions",
    "Tokens",
    "checked_conversation",
    "decode_reply",
    "encode_prompts",
    "padded",
    "parse_prompt",
    "token_texts",
    "tokens_of",
    "with_system",
]
