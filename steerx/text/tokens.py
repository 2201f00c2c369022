"""Tokenising and decoding that leave the caller's tokenizer as it is, and are safe in threads."""

from __future__ import annotations

import copy
import inspect
import re
import threading
import weakref
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any

from jinja2 import TemplateError

from steerx._support.arguments import check_tokenizer
from steerx._support.limits import check_length
from steerx.text.reasoning import KNOWN_MARKERS, Markers, markers_in

# Lone surrogates serve as marks, since `check_text` refuses them in a user's text.
SLOT = "\udfff"  # stands for a message's content
_BREAK = "\udffe"  # where a text is cut, so that no token spans the place
_THOUGHT = "\udffd"  # stands for an answer's reasoning
_FIRST_SYMBOL = 0xD800

REASONING_KEYS = ("reasoning", "reasoning_content", "thinking")  # each template reads one of them


class Tokens:
    """A private copy of a tokenizer, whose settings never change. `tokens_of` makes it.

    A control token is a special token, or any added token that the chat template writes.
    """

    def __init__(self, tokenizer: Any) -> None:
        self._copy = copy.deepcopy(tokenizer)
        # A template's tokens must be found whatever the caller has chosen for raw texts.
        self._raw = copy.deepcopy(tokenizer) if tokenizer.split_special_tokens else self._copy
        self._copy.split_special_tokens = False
        self._raw.encode("")
        self.around: list[int] = self._copy.encode("")  # this call also turns padding and truncation off
        self.size = len(self._copy)
        self.has_template = bool(self._copy.chat_template)
        self.bos: str | None = self._copy.bos_token
        # As template options, these would replace the template or the conversation, or cut it short.
        arguments = inspect.signature(self._copy.apply_chat_template).parameters.keys() - {
            "tools",
            "documents",
        }
        self.not_options = {*arguments, *self._copy.SPECIAL_TOKENS_ATTRIBUTES, "messages", "conversations"}
        leads = self._copy.bos_token_id, self._copy.eos_token_id
        self.lead: int | None = next(
            (token for token in leads if token is not None), None
        )  # may begin a text
        added = self._copy.added_tokens_decoder
        self.special = {index for index, token in added.items() if token.special}
        self._find_controls({index: token.content for index, token in added.items()})

    def _find_controls(self, added: dict[int, str]) -> None:
        asked, plain, reasoned = self._samples()
        template = f"{self._copy.chat_template}{asked}{plain}"
        own = markers_in(asked, plain, reasoned, _THOUGHT, SLOT)
        whole = set(added.values())
        known = [each for each in KNOWN_MARKERS if each.sign in template or each.sign in whole]
        self.markers: Markers | None = next(iter(known), own)  # None for a model that does not reason
        self.may_reason = self.markers is not None and (
            not self.has_template or self.markers.sign in template
        )
        self.may_reason |= own is not None
        self.writes_reasoning = own is not None  # from a message's `REASONING_KEYS`
        marks = self.markers.all if self.markers else ()
        written = f"{template}{marks}"
        # Some vocabularies add runs of spaces, or words, which are text wherever they stand.
        used = {
            index: name
            for index, name in added.items()
            if name in written and (index in self.special or re.fullmatch(r"[<\[].+[>\]]", name))
        }
        self.symbols = {index: chr(_FIRST_SYMBOL + at) for at, index in enumerate(used)}
        self._symbol_of = {used[index]: symbol for index, symbol in self.symbols.items()}
        self._shown = {ord(s): "" if i in self.special else used[i] for i, s in self.symbols.items()}
        self._written = _any_of(used.values())
        names = {*used.values(), *marks, *(added[index] for index in self.special)}
        # The first character of each name, since one name may hold another.
        self._names = re.compile(f"(?s)(?={_any_of(name for name in names if len(name) > 1).pattern}).")

    def _samples(self) -> tuple[str, str, str]:
        """What the template writes for a question, for its answer, and for an answer with reasoning."""
        found, asked = ["", "", ""], [{"role": "user", "content": "?"}]
        answer = {"role": "assistant", "content": SLOT}
        chats = asked, [*asked, answer], [*asked, {**answer, **dict.fromkeys(REASONING_KEYS, _THOUGHT)}]
        for at, chat in enumerate(chats if self.has_template else ()):
            with suppress(TemplateError, TypeError):  # its fault is reported when a conversation meets it
                found[at] = self.render(chat, add_generation_prompt=at == 0)
        return found[0], found[1], found[2]

    def render(self, messages: Sequence[Any], **options: Any) -> str:
        return str(self._copy.apply_chat_template(list(messages), tokenize=False, **options))

    def guarded(self, text: str) -> str:
        """``text``, in which neither a template nor `encode` will find a control token."""
        return self._names.sub(lambda first: first[0] + _BREAK, text)

    def encode(self, texts: Iterable[str]) -> list[list[int]]:
        """The ids of each text alone, with no special tokens around them."""
        cut = [text.split(_BREAK) for text in texts]
        pieces = iter(self._ids([piece for text in cut for piece in text], False))
        return [[token for ids in islice(pieces, len(text)) for token in ids] for text in cut]

    def encode_raw(self, texts: Sequence[str]) -> list[list[int]]:
        """With the tokens that the tokenizer puts around a text, but never a second BOS."""
        adds_bos = self.bos is not None and self.around[:1] == [self._copy.bos_token_id]
        return [
            ids[1:] if adds_bos and ids[:2] == self.around[:1] * 2 else ids for ids in self._ids(texts, True)
        ]

    def _ids(self, texts: Sequence[str], special: bool) -> list[list[int]]:
        options = {"add_special_tokens": special, "return_attention_mask": False, "verbose": False}
        return (
            list((self._raw if special else self._copy)(list(texts), **options)["input_ids"]) if texts else []
        )

    def decode(self, ids: Iterable[int], special: bool = False) -> str:
        """Logits can be wider than the tokenizer. Those ids have no text."""
        known = [token for token in ids if token < self.size]
        options = {"skip_special_tokens": not special, "clean_up_tokenization_spaces": False}
        return str(self._copy.decode(known, **options))

    def symbolised(self, written: str) -> str:
        """What a template wrote, with one character for each control token, as in `symbols`."""
        return self._written.sub(lambda name: self._symbol_of[name[0]], written)

    def shown(self, symbolised: str) -> str:
        """Back to text, without the special tokens."""
        return symbolised.translate(self._shown)


def _any_of(names: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(names, key=len, reverse=True))) or "(?!)")


_copies: weakref.WeakKeyDictionary[Any, tuple[Any, Tokens]] = weakref.WeakKeyDictionary()
_copying = threading.Lock()


def tokens_of(tokenizer: Any) -> Tokens:
    """The copy of ``tokenizer``. A new one is made only if the tokenizer has been changed."""
    if isinstance(tokenizer, Tokens):
        return tokenizer
    check_tokenizer(tokenizer)
    backend = getattr(tokenizer, "backend_tokenizer", None)
    stages = [getattr(backend, name, None) for name in ("normalizer", "pre_tokenizer", "post_processor")]
    settings = (
        [stage.__getstate__() for stage in stages if stage is not None],
        tokenizer.added_tokens_decoder,
        tokenizer.special_tokens_map,
        tokenizer.split_special_tokens,
        str(tokenizer.chat_template),
    )
    with _copying:
        if tokenizer not in _copies or _copies[tokenizer][0] != settings:
            _copies[tokenizer] = settings, Tokens(tokenizer)
        return _copies[tokenizer][1]


def check_text(name: str, text: str) -> None:
    check_length(name, text)
    try:
        text.encode()
    except UnicodeEncodeError as error:  # as from a terminal with another encoding
        raise ValueError(f"{name} is not valid Unicode: it holds {text[error.start]!r}") from None
