"""``steerx chat``."""

from __future__ import annotations

import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from contextlib import closing, suppress
from importlib import import_module
from typing import TYPE_CHECKING

from steerx._support.limits import MAX_CHARACTERS
from steerx._support.terminal import table
from steerx.cli import catalogue, console, declare, values
from steerx.serving.catalogue import Catalogue
from steerx.serving.limits import Limits

if TYPE_CHECKING:
    from steerx.serving.conversation import Conversation

SUMMARY = "Talk with a steered model, and change the steering between turns."
EXAMPLES = [
    "--control french",
    "--control french --control happy --steer french+happy:0.5 --compare",
]

_HELP = {
    "/steer NAMES": "choose the controls, as in {example}; /steer off uses none",
    "/strength X": "use each chosen control at X times its saved strength",
    "/compare": "show the unsteered answer beside the steered one, or stop",
    "/again": "answer the last message anew",
    "/clear": "forget the conversation",
    "/quit": "leave, as Ctrl-D does. Ctrl-C stops an answer",
}


def add_options(parser: ArgumentParser) -> None:
    model = declare.placed_model(parser, optional=True)
    declare.writing(model)
    catalogue.add_options(parser)
    group = parser.add_argument_group("conversation")
    declare.option(group, "--steer", values.text, "NAMES", "such as french:0.5+happy (default: all controls)")
    declare.flag(group, "--compare", "show the unsteered answer beside the steered one")
    declare.option(group, "--system", values.text, "TEXT", "a system prompt")
    declare.sampling(parser, tokens=512)
    parser.set_defaults(progress=None)


def run(options: Namespace) -> None:
    sources = catalogue.find_sources(options)
    limits = Limits(strength=1000, stack=len(sources) + 1)  # one's own model needs no protection
    with catalogue.running(options, sources, limits) as (engine, known):
        from steerx.serving.conversation import Conversation
        from steerx.serving.sampling import Sampling

        names = "temperature", "top_k", "top_p", "repetition_penalty", "seed"
        sampling = Sampling(**{name: getattr(options, name) for name in names})
        chat = engine.tokens.has_template and options.chat is None
        conversation = Conversation(engine, sampling, options.tokens, chat, options.system)
        session = _Session(conversation, known, options.compare)
        session.steer(options.steer or "+".join(sources) or "off")
        if not chat:
            console.note("There is no chat template in use, so each line is a text to continue.")
        for line in _lines(session):
            try:
                session.take(line)
            except KeyboardInterrupt:
                console.note("(stopped)")
            except Exception as error:
                if not sys.stdin.isatty():  # a script cannot mend its line, and the next would be wrong too
                    raise
                console.note(console.explain(error))


def _lines(session: _Session) -> Iterator[str]:
    if sys.stdin.isatty():
        with suppress(ImportError):
            import_module("readline")  # gives input() editing and a history
        console.note("Type a message, or /help.")
    while True:
        try:
            line = input(f"\n{session.steering}> ") if sys.stdin.isatty() else _piped_line()
        except EOFError:
            return console.note("") if sys.stdin.isatty() else None
        if line.strip() in ("/quit", "/exit"):
            return
        if line.strip():
            yield line.strip()


def _piped_line() -> str:
    if line := sys.stdin.readline(MAX_CHARACTERS + 2):
        return line
    raise EOFError


class _Session:
    def __init__(self, conversation: Conversation, known: Catalogue, compare: bool) -> None:
        self._conversation, self._known, self._compare = conversation, known, compare
        self.steering = known.base

    def steer(self, name: str) -> None:
        name = self._known.base if name == "off" else name.replace(" ", "")
        self._known.choices(name)
        self.steering = name

    def take(self, line: str) -> None:
        command, _, argument = line.partition(" ")
        if not (command.startswith("/") and command[1:].isalpha()):  # a path is a message
            self._answer(line)
        elif command == "/steer" and argument:
            self.steer(argument.strip())
        elif command == "/strength" and argument:
            plain = self.steering == self._known.base
            names = self._known.controls if plain else [p.partition(":")[0] for p in self.steering.split("+")]
            self.steer("+".join(f"{name}:{argument}" for name in names) or "off")
        elif command == "/compare":
            self._compare = not self._compare
            console.note(f"The unsteered answer is {'shown' if self._compare else 'hidden'}.")
        elif command == "/again" and self._conversation.turns:
            self._answer(self._conversation.turns.pop()[0])
        elif command == "/clear":
            self._conversation.clear()
            console.note("The conversation is forgotten.")
        else:
            example = "+".join(self._known.controls or ["NAME"]) + ":0.5"
            console.note(table(_HELP.items()).format(example=example))

    def _answer(self, message: str) -> None:
        from steerx.cli.answers import show_one, show_two

        controls, forgotten = self._known.resolve(self.steering), self._conversation.forgotten
        compare = self._compare and bool(controls)
        with closing(self._conversation.answer(message, controls, compare)) as updates:
            if compare:
                show_two(updates, [self.steering, "unsteered"])
            else:
                show_one(update for _, update in updates)
        if self._conversation.forgotten > forgotten:
            console.note("(The oldest turns no longer fit the model, and are left out.)")
