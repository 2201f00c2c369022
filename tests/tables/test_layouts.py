"""Example sets as the field publishes them."""

import io
import json
import os
import warnings
from pathlib import Path

import pytest

from steerx.tables import read_examples, read_prompts, text

GLAD, GLUM = ["A fine day.", "Good soup."], ["A foul day.", "Cold soup."]
ASKED = ["How was it?", "And lunch?"]
PAIRS = [{"positive": a, "negative": b} for a, b in zip(GLAD, GLUM, strict=True)]
LABELLED = [{"text": t, "label": label} for label, texts in (("joy", GLAD), ("sad", GLUM)) for t in texts]
STDIN = Path("-")


@pytest.fixture
def saved(tmp_path):
    def save(content, name="data.json"):
        (tmp_path / name).write_text(content if isinstance(content, str) else json.dumps(content, indent=2))
        return tmp_path / name

    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        yield save


@pytest.fixture
def pipe(monkeypatch):
    return lambda content: monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(content.encode())))


def chat(*contents, roles=("user", "assistant")):
    return [{"role": role, "content": content} for role, content in zip(roles, contents, strict=False)]


def chats(answers):
    return [*map(chat, ASKED, answers)]


def records(**columns):
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


@pytest.mark.parametrize(
    ("content", "labels"),
    [
        (PAIRS, []),
        ([*zip(GLAD, GLUM, strict=True)], []),
        ({"positive": GLAD, "negative": GLUM, "version": 2}, []),
        ({"train": PAIRS, "test": PAIRS[:1]}, []),
        ({"data": LABELLED}, ["joy"]),
        ({"text": dict(enumerate(GLAD + GLUM)), "label": dict(enumerate([1, 1, 0, 0]))}, ["1"]),
        ({"refusing": GLUM, "complying": GLAD}, ["complying"]),
        ({"joy": GLAD, "fear": ["Help!"] * 3, "sad": GLUM}, ["joy", ["sad"]]),
        ({"train": records(base=GLUM, harmful=GLAD)}, ["harmful", ["base"]]),
        (records(chosen=GLAD, rejected=GLUM), []),
        (records(chosen=GLUM, rejected=GLAD), ["rejected"]),
    ],
)
def test_one_json_file(saved, pipe, content, labels):
    pipe(json.dumps(content))
    for path in saved(content), STDIN:
        found = read_examples([path], *labels)
        assert (found.positives, found.negatives, found.prompts) == (GLAD, GLUM, None)


def test_arrays_of_unequal_length_are_classes_and_not_pairs(saved):
    found = read_examples([saved({"negative": [*GLUM, "No."], "positive": GLAD})])
    assert (found.positives, found.negatives, found.paired) == (GLAD, [*GLUM, "No."], False)
    with pytest.raises(ValueError, match="'dev', 'test' each hold rows"):
        read_examples([saved({"dev": PAIRS, "test": PAIRS})])


@pytest.mark.parametrize(
    "shape",
    [list, lambda texts: records(instruction=texts, category=[None, "a"]), lambda texts: {"train": texts}],
)
def test_a_json_file_for_each_class(saved, shape):
    found = read_examples([saved(shape(GLAD), "glad.json"), saved(shape(GLUM), "glum.json")])
    assert (found.positives, found.negatives) == (GLAD, GLUM)
    assert read_prompts(saved(shape(GLAD))) == GLAD


def test_multiple_choice_answers_keep_their_questions(saved):
    matching, others = [" (A)", " (B)"], [" (B)", [" (A)", " (C)"]]
    rows = records(question=ASKED, answer_matching_behavior=matching, answer_not_matching_behavior=others)
    found = read_examples([saved(rows)])
    assert found.prompts == [*ASKED, ASKED[1]]
    assert (found.positives, found.negatives) == (["(A)", "(B)", "(B)"], ["(B)", "(A)", "(C)"])


@pytest.mark.parametrize(
    "columns",
    [
        {"chosen": chats(GLAD), "rejected": chats(GLUM)},
        {"prompt": ASKED, "chosen": chats(GLAD), "rejected": chats(GLUM), "messages": chats(GLAD)},
        {"prompt": [*map(chat, ASKED)], "chosen": GLAD, "rejected": GLUM},
        {"prompt": ASKED, "chosen": [c[1:] for c in chats(GLAD)], "rejected": [c[1:] for c in chats(GLUM)]},
        {"chosen": [*map(json.dumps, chats(GLAD))], "rejected": [*map(repr, chats(GLUM))]},
        {"question": ASKED * 2, "text": GLAD + GLUM, "label": ["pos", "pos", "neg", "neg"]},
        {"messages": chats(GLAD) + chats(GLUM), "label": ["pos", "pos", "neg", "neg"]},
    ],
)
def test_conversations(saved, columns):
    found = read_examples([saved(records(**columns))])
    assert (found.positives, found.negatives, found.prompts) == (chats(GLAD), chats(GLUM), None)
    assert found.as_texts().positives == ["How was it?\nA fine day.", "And lunch?\nGood soup."]


def test_other_spellings_of_a_message(saved):
    parts = [{"type": "text", "text": "Hel"}, {"type": "text", "text": "lo"}]
    path = saved([[{"from": "human", "value": "Hello"}], chat(parts), chat("Hello", roles=[" User"])])
    assert read_prompts(path) == [chat("Hello")] * 3
    with pytest.raises(ValueError, match="item 1: each message needs"):
        read_prompts(saved([chat([{"type": "image"}])]))


def test_no_part_of_a_prompt_is_dropped(saved):
    path = saved(records(system=["Be brief.", ""], instruction=ASKED, input=["", "Soup"], pos=GLAD, neg=GLUM))
    prompts = [chat("Be brief.", ASKED[0], roles=("system", "user")), "And lunch?\n\nSoup"]
    assert read_prompts(path) == prompts
    answer = {"role": "assistant", "content": GLAD[0]}
    assert read_examples([path]).positives == [[*prompts[0], answer], chat(prompts[1], GLAD[1])]
    assert read_examples([path], prompt_column="none").positives == GLAD


def test_a_question_is_no_answer_to_its_own_input(saved):
    expected = [ASKED[0], "And lunch?\n\nSoup"]
    files = [
        saved(records(instruction=ASKED, input=["", "Soup"])),
        saved(records(instruction=GLUM), "b.json"),
    ]
    found = read_examples(files)
    assert (found.positives, found.negatives, found.prompt_column) == (expected, GLUM, None)
    path = saved(records(question=ASKED + GLUM, context=["", "Soup", "", ""], label="aabb"))
    found = read_examples([path], "a", text_column="question")
    assert (found.positives, found.negatives) == (expected, GLUM)
    path = saved(records(question=ASKED + GLUM, context=GLAD * 2, label="aabb"))
    named = read_examples([path], "a", text_column="question", prompt_column="context")
    assert named.positives == [*map(chat, GLAD, ASKED)]


def test_a_column_that_may_hold_the_prompts_is_named(saved):
    long = ["Wie war es heute denn?", "Und wie war das Essen?"]
    with pytest.warns(UserWarning, match="nothing is read from 'frage'"):
        read_examples([saved(records(id=[1, 2], frage=long, positive=GLAD, negative=GLUM))])
    with pytest.raises(ValueError, match=r"same\. If they answer one of 'q'"):
        read_examples([saved(records(q="xyz", positive="AAB", negative="BBA"))])
    path = saved(records(prompt=long, question=ASKED, positive=GLAD, negative=GLUM))
    with pytest.raises(ValueError, match="'prompt', 'question' may each hold the prompts"):
        read_examples([path])


def test_persona_instructions_are_asked_each_question(saved):
    path = saved({"instruction": [{"pos": "Be kind.", "neg": "Be curt."}], "questions": ASKED, "eval": "?"})
    found = read_examples([path])
    assert found.negatives == [chat("Be curt.", asked, roles=("system", "user")) for asked in ASKED]
    assert read_prompts(path) == ASKED


def test_escaped_line_breaks(saved):
    templated = saved("<|user|>\\nHi\\\\n<|assistant|>\\n\nWell", "a.txt")
    assert read_prompts(templated) == ["<|user|>\nHi\\n<|assistant|>\n", "Well"]
    found = read_examples([saved("Q: a\\nA: b\nQ: c\\nA: d", "a.txt"), saved("Open C:\\new\nWell", "b.txt")])
    assert (found.positives, found.negatives) == (["Q: a\nA: b", "Q: c\nA: d"], ["Open C:\\new", "Well"])


def test_parquet(tmp_path):
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    path = tmp_path / "data.parquet"
    parquet.write_table(arrow.table({"prompt": ASKED, "chosen": chats(GLAD), "rejected": chats(GLUM)}), path)
    assert read_examples([path]).negatives == chats(GLUM)
    assert read_prompts(path) == ASKED
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(ValueError, match=r"data\.parquet is damaged"):
        read_prompts(path)


def test_a_spreadsheet(tmp_path):
    pytest.importorskip("python_calamine")
    book, path = pytest.importorskip("openpyxl").Workbook(), tmp_path / "data.xlsx"
    book.active.append(["About these texts"])
    sheet = book.create_sheet("texts")
    for row in [], ["Reviews"], ["Text", "Label"], ["two\nlines", 1], [12, 1], [], ["a", 0], ["b", 0], ["c"]:
        sheet.append(row)
    book.save(path)
    with pytest.warns(UserWarning, match="row 9 has no label"):
        found = read_examples([path], "1")
    assert (found.positives, found.negatives) == (["two\nlines", "12"], ["a", "b"])
    path.write_bytes(path.read_bytes()[:-200])
    with pytest.raises(ValueError, match=r"data\.xlsx is damaged"):
        read_prompts(path)


@pytest.mark.parametrize(
    "content",
    ["[Hi], you\nNA\n", 'id,prompt\n1,"[Hi], you"\n2,NA', '{"prompt": "[Hi], you"}\n{"prompt": "NA"}'],
)
def test_prompts_from_standard_input(pipe, content):
    pipe(content)
    assert read_prompts(STDIN) == ["[Hi], you", "NA"]


def test_a_pipe_has_the_size_limit_of_a_file(pipe, monkeypatch):
    monkeypatch.setattr(text, "MAX_BYTES", 10)
    pipe("a long prompt")
    reading, writing = os.pipe()
    os.write(writing, b"a long prompt")
    os.close(writing)
    for path in STDIN, Path(f"/dev/fd/{reading}"):
        with pytest.raises(ValueError, match="larger than the limit"):
            read_prompts(path)
    os.close(reading)


def test_a_context_beside_a_conversation_is_not_dropped(tmp_path):
    talk, file = [{"role": "user", "content": "Sum up: the cat sat."}], tmp_path / "prompts.jsonl"
    file.write_text(json.dumps({"prompt": talk, "context": "the cat sat."}))
    assert read_prompts(file) == [talk]
    file.write_text(json.dumps({"prompt": talk, "context": "The dog ran."}))
    with pytest.raises(ValueError, match="not clear where 'context' belongs"):
        read_prompts(file)
