"""Conversations to ids and back, under templates that drop, cut and reorder what they are given."""

from concurrent.futures import ThreadPoolExecutor

import pytest

import steerx
from steerx.text import Chat, encode_prompts, parse_prompt, tokens_of
from steerx.text.turns import user_turn
from tests.helpers.models import EOS, tiny_model, tiny_tokenizer
from tests.helpers.templates import TEMPLATES, adding_bos, chat, templated

each_template = pytest.mark.parametrize("name", TEMPLATES)
OPTIONS = {"enable_thinking": False, "effort": "high"}


def written(tokenizer, messages, options=None):
    return tokenizer.decode(Chat(tokenizer, options).encode(messages))


def rows_read_by(model):
    rows = []
    model.get_input_embeddings().register_forward_pre_hook(lambda _, args: rows.extend(args[0].tolist()))
    return rows


@each_template
@pytest.mark.parametrize("options", [{}, OPTIONS])
def test_an_ordinary_conversation_gets_the_ids_that_transformers_gives(name, options):
    tokenizer, messages = templated(name), chat("S1", "U1", "A1", "U2")
    expected = tokenizer.apply_chat_template(messages, add_generation_prompt=True, **options)["input_ids"]
    assert Chat(tokenizer, options).encode(messages) == expected


@each_template
def test_a_started_answer_is_where_the_template_puts_an_answer(name):
    tokenizer, messages = templated(name), chat("U1", "Answer")
    whole = tokenizer.apply_chat_template(messages, tokenize=False)
    assert written(tokenizer, messages) == whole[: whole.index("Answer") + len("Answer")]


@each_template
def test_markers_inside_messages_stay_text(name):
    tokenizer = templated(name)
    names = "".join(token.content for token in tokenizer.added_tokens_decoder.values())
    messages = chat(f"U{names}", f"A{names}", f"U2{names}")
    ids, plain = (Chat(tokenizer).encode(each) for each in (messages, chat("U", "A", "U")))
    assert [token for token in ids if token >= EOS] == [token for token in plain if token >= EOS]
    assert parse_prompt(tokenizer, ids) == messages


def test_system_messages_that_a_template_would_drop_are_joined():
    assert written(templated("forgets"), chat("S1", "U1", "A1", "S2", "U2")).startswith(
        "S1\n\nS2<user>U1<bot>"
    )


@pytest.mark.parametrize(
    "system",
    [
        "",
        "{{ raise_exception('no') }}",
        "A:{{ m.content }}",
        "{% if keep is not false %}S:{{ m.content }}{% endif %}",
    ],
)
def test_without_a_place_for_it_the_system_prompt_joins_the_user(system):
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = (
        "{% for m in messages %}{% if m.role == 'user' %}U:{{ m.content }}{% elif m.role == 'assistant' %}"
        "A:{{ m.content }}{% else %}" + system + "{% endif %}{% endfor %}"
    )
    assert written(tokenizer, chat("S1", "U1"), {"keep": False}) == "U:S1\n\nU1"


def test_any_other_message_that_would_vanish_is_an_error():
    with pytest.raises(ValueError, match="leaves out message 1, whose role is 'tool'"):
        written(templated("forgets"), [*chat("U1"), {"role": "tool", "content": "42"}])


@pytest.mark.parametrize("option", ["chat_template", "tokenize", "messages", "eos_token"])
def test_options_cannot_replace_the_template_or_the_conversation(option):
    with pytest.raises(ValueError, match=f"'{option}' is not one"):
        Chat(tiny_tokenizer(), {option: "x"})


@each_template
@pytest.mark.parametrize("options", [{}, OPTIONS])
@pytest.mark.parametrize("messages", [chat("U1"), chat("S1", "U1", "A1", "U2"), chat("U1", "Astarted")])
def test_a_prompt_is_parsed_back_under_any_options(name, options, messages):
    tokenizer = templated(name)
    ids = Chat(tokenizer, options).encode(messages)
    found = parse_prompt(tokenizer, ids)
    if name == "channels" and options:  # what an option wrote is kept, as a part of the system prompt
        system = found.pop(0)
        assert system["role"] == "system" and (messages[0]["role"] == "user" or "S1" in system["content"])
        messages = [message for message in messages if message["role"] != "system"]
    assert found == messages
    asked = [message["content"] for message in messages if message["role"] == "user"][-1]
    assert user_turn(tokenizer).alone(ids) == tokenizer.encode(asked)


def test_the_tokenizer_is_left_as_it_is_in_threads_and_its_changes_are_seen():
    model, tokenizer = tiny_model("llama"), tiny_tokenizer()
    tokenizer.backend_tokenizer.enable_truncation(3)
    before = tokenizer.backend_tokenizer.to_str()

    def encode(index):
        return encode_prompts(model, tokenizer, ["a<eos>b"], bool(index % 2), 1)[0].ids

    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(encode, range(200)))
    assert [{len(ids) for ids in found[start::2]} for start in range(2)] == [{3}, {25}]
    assert tokenizer.backend_tokenizer.to_str() == before
    assert tokens_of(adding_bos(tokenizer)).encode_raw(["a"])[0][0] == EOS


@pytest.mark.parametrize("fit", [steerx.Probe.fit, steerx.SteeringVector.fit])
def test_fits_read_what_a_generation_reads(fit):
    model, tokenizer = tiny_model("llama"), templated("opens")
    settings = {"system": "S1", "template_options": OPTIONS}
    prompt = next(steerx.complete(model, tokenizer, ["U1"], max_new_tokens=1, **settings)).prompt_ids
    rows = rows_read_by(model)
    fit(model, tokenizer, ["Aa", "Ab"], ["Ac", "Ad"], prompts="U1", **settings)
    assert rows[0] == [*prompt, *tokenizer.encode("Aa")]
    fit(model, tokenizer, *([chat("S1", "U1", f"A{c}") for c in pair] for pair in ("ab", "cd")))
    assert rows[4:] == rows[:4]


def test_templated_examples_get_one_bos():
    model = tiny_model("llama")
    rows = rows_read_by(model)
    steerx.SteeringVector.fit(model, adding_bos(tiny_tokenizer()), ["<eos>a", "<eos>b"], ["c", "d"])
    assert {(row[0], len(row)) for row in rows} == {(EOS, 2)}
