import csv
import io
import json

import pytest

from steerx.tables import read_examples, read_prompts, text

GLAD = ["A good day, really", 'She said "yes"; I smiled', "NA", "two\nlines"]
GLUM = ["Café\tclosed", "null", "0012"]
ROWS = [*((line, "joy") for line in GLAD), *((line, "gloom") for line in GLUM)]


def table(rows=ROWS, header=("text", "label"), **dialect):
    buffer = io.StringIO()
    csv.writer(buffer, **{"lineterminator": "\n", **dialect}).writerows([header, *rows])
    return buffer.getvalue()


def json_lines(*records):
    return "".join(json.dumps(record) + "\n" for record in records)


@pytest.fixture
def saved(tmp_path):
    def save(content, name="data.csv"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / name

    return save


SAME = {
    "clean.csv": table(),
    "excel.CSV": "\ufeff" + table(delimiter=";").replace("\n", "\r\n"),
    "old_mac.csv": table().replace("\n", "\r"),
    "quoted.tsv": table(delimiter="\t"),
    "tabs.txt": table(delimiter="\t", quoting=csv.QUOTE_ALL),
    "titled.csv": "sep=,\nMy texts, 2024\n\n" + table(),
    "case.csv": table([(f" {t} ", f" {label.upper()}.") for t, label in ROWS], (" Text", "LABEL ")),
    "blank_rows.csv": table([*ROWS[:2], (), ("", ""), ("  ",), *ROWS[2:], ("", "", "")]),
    "joined.csv": table(ROWS[:3]) + table(ROWS[3:]),
    "joined_excel.csv": "\ufeff" + table(ROWS[:3]) + "\ufeff" + table(ROWS[3:]),
    "pandas.csv": table([(n, label, t, "") for n, (t, label) in enumerate(ROWS)], ("", "label", "text", "")),
    "web.csv": table().replace("é", "e\u0301").replace("good day", "good\xa0day"),
    "rows.jsonl": "\n".join(json_lines({"Label": label, "text": t, "id": [1]}) for t, label in ROWS),
}


@pytest.mark.parametrize("name", SAME)
def test_every_way_of_saving_gives_the_same_texts(saved, name):
    found = read_examples([saved(SAME[name], name)], "Joy")
    assert (found.positives, found.negatives, found.labels) == (GLAD, GLUM, {"joy": 4, "gloom": 3})


@pytest.mark.parametrize("texts", [['"Yes" he said', "b", "c", '6" tall'], ['"open', "b", 'shut"', "d"]])
def test_quotes_in_an_unquoted_tsv_are_text(saved, texts):
    lines = [f"{line}\t{place // 2}\n" for place, line in enumerate(texts)]
    found = read_examples([saved("text\tlabel\n" + "".join(lines), "data.tsv")], "0")
    assert found.positives + found.negatives == texts


def test_numbers_as_labels(saved):
    labels = [1, 1.0, "1E+00", 10, "10.00", 1.5, "1.5"]
    path = saved(json_lines(*({"text": f"t{n}", "label": x} for n, x in enumerate(labels))), "data.jsonl")
    assert read_examples([path], "1.0").labels == {"1": 3, "10": 2, "1.5": 2}


def test_other_labels_are_negative_unless_some_are_named(saved):
    path = saved(table(zip("abcdefg", "xxyyzzw", strict=True), ("Review", "Stars")))
    columns = {"text_column": "review", "label_column": "stars"}
    with pytest.warns(UserWarning, match="occurs once.*'w'"):
        assert read_examples([path], "x", **columns).negatives == [*"cdefg"]
    assert read_examples([path], "x", ["Y", "w"], **columns).negatives == [*"cdg"]


@pytest.mark.parametrize(
    ("label", "message"),
    [("", "line 2 has no label"), ("#N/A", "'#n/a'"), ("love, joy", "'love, joy'"), ("['joy']", "joy")],
)
def test_a_row_without_a_label_is_no_negative(saved, label, message):
    with pytest.warns(UserWarning, match=f"skipped .*{message}"):
        assert read_examples([saved(table([("unsure", label), *ROWS]))], "joy").negatives == GLUM


def test_pairs(saved):
    rows = [("p", "a", "b"), ("q", "c", "d")]
    found = read_examples([saved(table(rows, ("Prompt", "positive", "negative")))])
    assert [*zip(found.prompts, found.positives, found.negatives, strict=True)] == rows
    found = read_examples([saved(table(rows, ("id", "rejected", "chosen")))], "chosen", ["rejected"])
    assert (found.paired, found.prompts, found.positives) == (True, None, ["b", "d"])
    path = saved(table(rows, ("question", "positive", "negative")))
    found = read_examples([path], "negative", prompt_column="Question")
    assert (found.prompts, found.positives, found.negatives) == (["p", "q"], ["b", "d"], ["a", "c"])
    with pytest.raises(ValueError, match="no pairs with prompts in a column 'query'"):
        read_examples([path], prompt_column="query")
    with pytest.raises(ValueError, match="--negative names one column"):
        read_examples([path], None, ["negative", "question"])


@pytest.mark.parametrize("slip", ["jo", "jyo", "joyy", "hoy"])
def test_a_slip_for_the_positive_label_is_no_negative(saved, slip):
    path = saved(table([*ROWS, ("Lovely", slip)]))
    with pytest.raises(ValueError, match=f"'{slip}' may be a slip for 'joy'"):
        read_examples([path], "joy")
    assert read_examples([path], "joy", ["gloom"]).negatives == GLUM


@pytest.mark.parametrize(("positive", "other", "count"), [("5 stars", "4 stars", 2), ("sad", "mad", 5)])
def test_labels_that_only_look_alike(saved, positive, other, count):
    rows = enumerate([positive] * 9 + [other] * count)
    assert read_examples([saved(table(rows))], positive).labels == {positive: 9, other: count}


def test_two_text_files(saved):
    paths = [saved('\ufeffa, "b"\r\n\r\nc \r\n', "glad.txt"), saved("d\u2028e\nf", "glum.txt")]
    glad, glum = ['a, "b"', "c"], ["d\u2028e", "f"]
    assert (read_examples(paths).positives, read_examples(paths).negatives) == (glad, glum)
    assert read_examples(paths, "glum").positives == read_examples(paths, None, ["glad"]).positives == glum
    by_name = [saved("a\nb", "negative.txt"), saved("c\nd", "positive.txt")]
    with pytest.raises(ValueError, match="Swap the two"):
        read_examples(by_name)
    assert read_examples(by_name, "positive").positives == ["c", "d"]
    with pytest.raises(ValueError, match="one table, or two plain text files"):
        read_examples([saved(table()), saved(table(), "more.csv")])


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", " \n", "is empty"),
        ("a.csv", "text,label\n", "no rows"),
        ("a.csv", "review;stars\nfine;5\n", "'text' and 'label'.* line 1 has 'review', 'stars'"),
        ("a.csv", "text,Text,label\n", "line 1: 2 columns are named 'text'"),
        (
            "a.csv",
            'text,label\n"a\nb",joy\nwell, no,joy\n',
            "line 4: the header has 2 columns and this row 3",
        ),
        ("a.csv", "text,label\nbroken\nline,joy\n", "line 2: the header has 2 columns and this row 1"),
        ("a.csv", 'text,label\na,joy\n"open,joy\nb,joy\n', "line 3: .*quote"),
        ("a.csv", "text,label\na,joy\ncafé,joy\n".encode("cp1252"), "line 3: this is not UTF-8"),
        ("a.csv", "text,label\n".encode("utf-16-le"), "line 1: a NUL"),
        ("a.csv", "text,label\na,\n", "no complete row: line 2 has no label"),
        ("a.csv", "text,label\na,x\nb,x\nc,Y\n", r"label 'joy'. There are 'x' \(2\), 'y' \(1\)"),
        ("a.csv", "text,label\na,joy\nb,joy\n", "at least 2 negative texts"),
        ("a.csv", "text,label\na,joy\nb,joy\nb,x\na,x\n", "are the same"),
        ("a.csv", "text,label\na,joy\nlabel,text\njoy,b\n", "line 3: a second header"),
        ("a.csv", "text,joy,negative\na,1,0\nb,1,0\nc,0,1\n", "positive texts are only"),
        ("a.jsonl", '{"text": "a", "label": 1}\n{"text": \n', "line 2: .*not JSON"),
        ("a.json", '["a", "b"]', 'item 1 is "a".*take two files'),
        ("a.json", '[\n{"text": "a"},\n{"text": }]', "line 3: .*not JSON"),
        ("a.json", "[]", "is empty"),
        pytest.param("a.json", "[" * 100_000, "not JSON", id="nested"),
        ("a.json", '{"text": ["a", "b"], "label": [1]}', "'text' has 2 items, but 'label' 1"),
        ("a.csv", "version https://git-lfs.github.com/spec/v1\noid sha256:00\n", "git lfs pull"),
        ("a.jsonl", '{"text": "a", "label": [1, 2]}', r"line 1: expected a text, found \[1, 2\]"),
        ("a.jsonl", '{"text": "\\ud83d", "label": 1}', "line 1: .*half"),
    ],
)
def test_a_broken_file_is_refused_with_the_cause(saved, name, content, message):
    with pytest.raises(ValueError, match=f"{name}.*{message}"):
        read_examples([saved(content, name)], "joy")


def test_another_encoding_is_read_when_named(saved):
    assert read_examples([saved(table().encode("utf-16"))], "joy", encoding="utf-16").negatives == GLUM


def test_a_file_past_the_limit(saved, monkeypatch):
    monkeypatch.setattr(text, "MAX_BYTES", 10)
    with pytest.raises(ValueError, match="larger than the limit"):
        read_prompts(saved(table()))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("p.txt", "\ufeffWell, hello; you \r\n\r\nNA"),
        ("p.csv", "Prompt\nWell, hello; you\nNA\n"),
        ("p.csv", 'prompt\n"Well, hello; you"\n\nNA\n'),
        ("p.csv", 'id;prompt\n1;"Well, hello; you"\nid;prompt\n2;NA\n'),
        ("p.csv", 'id;text\n1;"Well, hello; you"\n2;NA\n'),
        ("p.jsonl", json_lines({"prompt": "Well, hello; you", "text": "no"}, {"prompt": "NA"})),
    ],
)
def test_prompts(saved, name, content):
    assert read_prompts(saved(content, name)) == ["Well, hello; you", "NA"]


def test_json_prompts_keep_their_white_space_and_may_be_chats(saved):
    prompts = ["  def f():\n", [{"role": "user", "content": "Hi"}]]
    assert read_prompts(saved(json_lines(*({"ask": p} for p in prompts)), "p.jsonl"), "Ask") == prompts
    for bad, message in ([{"role": "user"}], "each message needs"), (None, "this row has no prompt"):
        with pytest.raises(ValueError, match=f"line 2: {message}"):
            read_prompts(saved(json_lines({"prompt": "a"}, {"prompt": bad}), "p.jsonl"))
