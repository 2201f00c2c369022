import io
import sys

import pytest
from transformers import AutoModelForCausalLM

import steerx
from steerx.cli.answers import show_one, show_two
from steerx.serving.conversation import Conversation
from steerx.serving.engine import Engine
from steerx.serving.jobs import Update
from steerx.serving.sampling import Sampling
from tests.helpers.models import tiny_model, tiny_tokenizer
from tests.helpers.serving import alone, vector


@pytest.fixture
def chat(cli, monkeypatch):
    def run(options, *lines, **more):
        monkeypatch.setattr(sys, "stdin", io.StringIO("\n".join(lines)))
        return cli(f"chat --temperature 0 --tokens 6 {options}", **more)

    return run


def reply(model, controls, *turns, system=""):
    roles = ["user", "assistant"] * len(turns)
    text = system + "".join(f"[{role}]{turn}<eos>" for role, turn in zip(roles, turns, strict=False))
    tokenizer = tiny_tokenizer()
    return alone(model, tokenizer, tokenizer.encode(f"{text}[assistant]"), controls, 6)[0]


def test_a_conversation_goes_on_while_its_steering_changes(chat, shelf):
    lines = (
        "One",
        "/strength 0.5",
        "Two",
        "/steer off",
        "/again",
        "/clear",
        "/steer sasa",
        "/a/b",
        "/quit",
        "No",
    )
    shown = chat("--model chat --control v=vector --control sasa --steer v --system S", *lines)
    model = AutoModelForCausalLM.from_pretrained(shelf / "chat")
    steering, sasa = (steerx.load(shelf / name, model) for name in ("vector", "sasa"))
    options = {"system": "[system]S<eos>"}
    first = reply(model, steering, "One", **options)
    expected = [
        first,
        reply(model, steering.with_strength(4.5), "One", first, "Two", **options),
        reply(model, None, "One", first, "Two", **options),
        reply(model, sasa, "/a/b", **options),
    ]
    assert shown == "".join(f"{text}\n" for text in expected) and len(set(expected)) == 4


def test_a_base_model_continues_each_line(chat, shelf):
    model, tokenizer = AutoModelForCausalLM.from_pretrained(shelf / "base"), tiny_tokenizer()
    texts = (alone(model, tokenizer, tokenizer.encode(line), None, 6)[0] for line in ("One", "Two"))
    assert chat("--model base", "One", "Two") == "".join(f"{text}\n" for text in texts)


def test_compare_shows_two_columns_and_a_scripts_mistake_stops_it(chat):
    assert "| unsteered" in chat("--model chat --control vector --compare", "One")
    assert "no model or control 'x'" in chat("--model chat --control vector", "/steer x", "One", fails=True)


def test_the_unsteered_side_goes_on_from_its_own_answers(llama):
    with Engine(llama, tiny_tokenizer()) as engine:
        conversation = Conversation(engine, Sampling(temperature=0), 6, chat=True)
        for message in "One", "Two":
            list(conversation.answer(message, [vector(0)], compare=True))
    for side, controls in enumerate([vector(0), None]):
        first = reply(llama, controls, "One")
        assert [turn[1][side] for turn in conversation.turns] == [
            first,
            reply(llama, controls, "One", first, "Two"),
        ]


def test_old_turns_make_way_and_a_message_that_cannot_fit_is_refused():
    model = tiny_model("gpt2", n_positions=48)
    with Engine(model, tiny_tokenizer()) as engine:
        conversation = Conversation(engine, Sampling(temperature=0), 6, chat=True)
        for message in "One", "Two":
            list(conversation.answer(message, [], compare=False))
        with pytest.raises(ValueError, match="48 positions"):
            list(conversation.answer("x" * 48, [], compare=False))
    assert conversation.forgotten == 1 and conversation.turns[1:] == [("Two", [reply(model, None, "Two")])]


def test_a_models_escape_sequences_do_not_reach_the_terminal(capsys, monkeypatch):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    show_one([Update(reasoning="\x1b]0;a"), Update("\x1b[2J", finish="stop")])
    show_two([(1, Update("\x1b[2J", finish="stop"))], ["a", "b"])
    out, err = capsys.readouterr()
    assert "\x1b[2J" not in out and out.count(r"\x1b[2J") == 3 and err.startswith(r"\x1b]0;a")
