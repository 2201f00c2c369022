import json
from itertools import islice
from pathlib import Path

import pytest
import torch

import steerx
from steerx._support.terminal import harmless
from steerx.cli import main
from tests.cli.helpers import PROMPTS
from tests.helpers.models import tiny_model, tiny_tokenizer
from tests.helpers.scorers import encoder

GREEDY = "--temperature 0 --tokens 8 Hi"
BULK = "generate --model base --control sasa --prompts prompts.txt --tokens 3 --batch-size 2"


def greedy(model, prompt, *processors):
    tokenizer = tiny_tokenizer()
    ids = torch.tensor([tokenizer.encode(prompt)])
    output = model.generate(ids, logits_processor=processors, max_new_tokens=8)
    return tokenizer.decode(output[0, ids.shape[1] :], skip_special_tokens=True)


def test_a_prompt_is_streamed_with_the_chat_template_if_there_is_one(cli, llama, monkeypatch):
    assert cli(f"generate --model chat {GREEDY}") == greedy(llama, "[user]Hi<eos>[assistant]") + "\n"
    assert cli(f"generate --model chat --no-chat {GREEDY}") == greedy(llama, "Hi") + "\n"
    assert cli.err == ""
    monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    assert cli(f"generate --model base {GREEDY}") == harmless(f"Hi{greedy(llama, 'Hi')}\n")


@pytest.mark.parametrize(
    ("options", "beta", "strength"),
    [
        ("--optimize", 30, 9),
        ("--invert --device-map auto", -30, -9),
        ("--strength 2", 2, 2),
        ("--strength -40 --strength 3", -40, 3),
    ],
)
def test_controls_stack(cli, llama, options, beta, strength):
    if "--device-map" in options:
        pytest.importorskip("accelerate")
    found = cli(f"generate --model base --control sasa --control vector {options} {GREEDY} --json")
    plain, sasa = greedy(llama, "Hi"), steerx.SASA(llama, steerx.load("sasa", llama).value.probe, beta)
    with steerx.load("vector", llama).apply(llama, strength):
        assert found["text"] == greedy(llama, "Hi", sasa) != plain


@pytest.mark.parametrize(
    ("options", "method", "settings"),
    [("", "FUDGE", {}), ("--method rad --label 0 --invert", "RAD", {"label": "NEGATIVE", "invert": True})],
)
def test_a_classifier_as_the_control(cli, llama, options, method, settings):
    found = cli(f"generate --model base --control classifier --strength 50 {options} {GREEDY} --json")
    control = getattr(steerx, method)(llama, tiny_tokenizer(), encoder(), beta=50, **settings)
    assert found["text"] == greedy(llama, "Hi", control) != greedy(llama, "Hi")


def test_a_classifier_in_the_wrong_place_or_with_the_wrong_label(cli):
    error = cli("generate --model base --control classifier --label joy Hi", fails=True)
    assert "'NEGATIVE' (0), 'POSITIVE' (1). Choose one with --label" in error
    assert "not a trained language model" in cli("generate --model classifier Hi", fails=True)


def test_a_control_for_another_model(cli):
    tiny_model("llama", seed=1).save_pretrained("chat")
    assert "Pass --allow-transfer" in cli(f"generate --model chat --control sasa {GREEDY}", fails=True)
    assert cli(f"generate --model chat --control sasa --allow-transfer {GREEDY} --json")["tokens"] == 8


def test_a_file_of_prompts_and_the_seed(cli):
    rows = cli(f"{BULK} --json")
    assert [row["prompt"] for row in rows] == PROMPTS
    assert cli(BULK.replace("--prompts ", "")) == "".join(
        f"> {r['prompt']}\n{r['text'].strip()}\n\n" for r in rows
    )
    assert cli(f"{BULK} --json --seed 1 --progress") != rows and "Writing" in cli.err


def test_a_report(cli):
    cli("generate --model base --control sasa --tokens 4 '<b>Hi' --report new/text.html")
    assert "&lt;b&gt;Hi" in Path("new/text.html").read_text(encoding="utf-8")
    assert "exists" in cli("generate --model base Hi --report new/text.html", fails=True)


def test_an_interrupted_run_resumes_to_the_same_file(cli, monkeypatch):
    cli(f"{BULK} --out whole.jsonl")
    whole, out, complete = Path("whole.jsonl").read_bytes(), Path("out.jsonl"), steerx.complete
    assert [json.loads(line)["prompt"] for line in whole.splitlines()] == PROMPTS

    def interrupted(*arguments, **settings):
        yield from islice(complete(*arguments, **settings), 3)
        assert out.read_bytes().count(b"\n") == 3
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(steerx, "complete", interrupted)
        assert main([*BULK.split(), "--out", "out.jsonl"]) == 130
    for content, new in (out.read_bytes(), 2), (whole[:5], 5), (whole[:-9], 1), (whole, 0):
        out.write_bytes(content)
        assert cli(f"{BULK} --out out.jsonl --json")["new"] == new
        assert out.read_bytes() == whole


def test_another_runs_file_is_left_alone(cli):
    out, bulk = Path("out.jsonl"), f"{BULK} --out out.jsonl"
    cli(bulk)
    lines = out.read_bytes().splitlines(keepends=True)
    for content, options, cause in [
        (lines[0], "--seed 1", "other prompts or settings"),
        (lines[0], "--strength 2", "other prompts or settings"),
        (lines[0], "--prompts data.csv", "other prompts or settings"),
        (lines[0] + lines[2], "", "changed at line 2"),
        (b"my notes", "", "not by steerx"),
        (b"my notes", "--force --model ./absent", "absent"),
    ]:
        out.write_bytes(content)
        assert cause in cli(f"{bulk} {options}", fails=True)
        assert out.read_bytes() == content
    assert "one of the inputs" in cli(f"{BULK} --out prompts.txt --force", fails=True)
    cli(f"{bulk} --force")
    assert out.read_bytes() == b"".join(lines)
    Path("vector").replace("sasa/control.safetensors")
    assert "other prompts or settings" in cli(bulk, fails=True)


def test_a_file_in_the_prompts_place(cli):
    assert "promts.txt: No such file" in cli("generate --model base promts.txt", fails=True)
    Path("prompts.txt").rename("questions")
    assert len(cli("generate --model base --tokens 1 --json ./questions")) == len(PROMPTS)
    for text in "questions", "Open the file notes.txt":
        assert cli(f"generate --model base --tokens 1 --json '{text}'")["prompt"] == text


def test_strength_0_is_the_plain_model(cli):
    plain = "generate --model base --tokens 8 Hi"
    assert cli(f"{plain} --control classifier --method args --label 1 --strength 0") == cli(plain)


def test_a_label_that_is_named_by_a_number_is_no_index(cli, llama):
    stars = encoder({0: "1", 1: "2", 2: "3"})
    for part in stars:
        part.save_pretrained("stars")
    found = cli(f"generate --model base --control stars --label 1 --strength 50 {GREEDY} --json")["text"]
    first, second = (greedy(llama, "Hi", steerx.FUDGE(llama, tiny_tokenizer(), stars, n, 50)) for n in (0, 1))
    assert found == first != second


def test_a_report_reads_the_text_under_its_repetition_penalty(cli, llama):
    cli("generate --model base --control sasa --tokens 4 --repetition-penalty 0.2 Hi --report text.html")
    tokenizer, sasa, penalty = tiny_tokenizer(), steerx.load("sasa", llama), {"repetition_penalty": 0.2}
    (text,) = steerx.complete(llama, tokenizer, ["Hi"], sasa, chat=False, max_new_tokens=4, seed=0, **penalty)
    page = steerx.report(steerx.explain(llama, tokenizer, sasa, text, **penalty))
    assert Path("text.html").read_bytes().decode() == page


def test_prompts_from_standard_input(cli, monkeypatch):
    with open("prompts.txt") as prompts:
        monkeypatch.setattr("sys.stdin", prompts)
        assert [row["prompt"] for row in cli("generate --model base --tokens 1 --json -")] == PROMPTS
