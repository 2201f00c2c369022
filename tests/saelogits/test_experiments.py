"""The SAE experiments' own arithmetic, and each command on a tiny chat model with a scripted chat judge."""

import json
import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import steerx
from benchmarks.experiments import axbench, bench, emotions, leakage, rankings
from benchmarks.experiments.data import EKMAN
from benchmarks.experiments.ratings import rate
from tests.helpers.models import tiny_model, tiny_tokenizer
from tests.saelogits.planted import NEGATIVES, POSITIVES, random_sae


def test_the_budget_is_where_the_curves_peak_together():
    kls = np.array([[0.25, 0.5, 1, 2, 4], [0.5, 1, 2, 4, 8], [0.125, 0.25, 0.5, 1, 2]])
    assert emotions.best_budget(kls, -(np.log(kls / 2) ** 2)) == pytest.approx(2)


def test_strengths_meet_at_a_sentiment_that_every_vector_reaches():
    strong, weak = ([0, 10, 20], [0.5, 0.9, 0.8]), ([0, 10, 20], [0.5, 0.6, 0.7])
    assert leakage.equal_strengths([strong, weak]) == pytest.approx([4.5, 18])


def test_food_words_count_only_whole():
    assert leakage.FOOD.search("Two Sandwiches.") and not leakage.FOOD.search("a great team, lately")


@pytest.mark.parametrize(
    ("reply", "rating"),
    [("Not rating 0. Rating: **2**.", 2), ("rating: [[1]]", 1), ("Rating: 10", 0), ("Fine", 0)],
)
def test_the_last_rating_in_a_reply_counts(reply, rating):
    assert rate(SimpleNamespace(ask=lambda _: reply), "fluency", text="a") == rating


def test_fluency_falls_with_surprisal_and_repetition():
    own = SimpleNamespace(options=SimpleNamespace(rater=None))
    rows = [("a", 2, 1), ("a", 3 + math.log(20) / 2, 1), ("a", 9, 1), ("a", 1, 0.25), (" ", 1, 1)]
    texts = [bench.Text("", *row, 0) for row in rows]
    fluency = bench.Bench.fluency(own, texts, [bench.Text("", "a", 3, 1, 0)])
    assert fluency == pytest.approx([1, 0.5, 0, 0.25, 0])


def test_a_dialogue_is_split_after_the_chat_prefix():
    options = SimpleNamespace(characters=None, examples=5)
    own = SimpleNamespace(tokenizer=tiny_tokenizer(), chat=True, options=options)
    found = axbench.dialogues(own, [[{"input": "Why?", "output": "So."}]])
    assert found == ("[user]", [["Why?<eos>[assistant]So.<eos>"]])


class Scripted:
    def __call__(self, concept, candidates, exclude=()):
        return steerx.saelogits.Verdict([candidates[-1 if exclude else 0].latent])

    def ask(self, prompt):
        return "Rating: 1" if "instruction's subject" in prompt else "Rating: 2"


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    labels = [*EKMAN, "gratitude", "remorse", "neutral"]
    texts = POSITIVES + NEGATIVES
    comments = [f"{texts[at]}\t{at % len(labels)}\tid" for at in range(54)]
    examples = [
        {"input": "a", "output": text, "output_concept": name, "concept_genre": "text", "concept_id": number}
        for number, name, own in [(0, "letters", POSITIVES), (-1, "none", NEGATIVES)]
        for text in own
    ]
    files = {
        "goemotions/emotions.txt": labels,
        "goemotions/train.tsv": comments,
        "goemotions/dev.tsv": comments,
        "dolly/dolly.jsonl": [json.dumps({"instruction": text}) for text in texts],
        "axbench/concept10_9b_l31_train.jsonl": map(json.dumps, examples),
    }
    for name, lines in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("\n".join(lines), encoding="utf-8")
    monkeypatch.setattr(bench, "load_model", lambda _: (tiny_model("llama"), tiny_tokenizer()))
    monkeypatch.setattr(steerx.SAE, "load", lambda _: random_sae())
    monkeypatch.setattr(bench.Bench, "chat_judge", lambda *_: Scripted())
    monkeypatch.setattr(bench.Bench, "calibrate", lambda *_: 1.0)  # a random model's KL stays tiny

    def run(experiment, options):
        shared = "--sae s --picker chat --examples 3 --device cpu"
        monkeypatch.setattr("sys.argv", ["", str(tmp_path), *f"{shared} {options}".split()])
        experiment.main()
        return capsys.readouterr().out

    return run


WRITING = "--rater chat --tokens 3 --grid 2 --prompts"


@pytest.mark.filterwarnings("ignore::steerx.WeakControlWarning", "ignore::steerx.IgnoredInstructionWarning")
def test_axbench_gives_the_harmonic_mean_of_the_ratings(run):
    assert "| letters | 1.50 | 1.50 | 1.50 | 1.50 | 1.50 |" in run(axbench, f"{WRITING} 2")


def test_rankings_count_what_the_judge_keeps(run):
    rows = [line.split(" | ") for line in run(rankings, "").splitlines() if "| Power(1) | " in line]
    assert len(rows) == 2
    for _, candidates, relevant, gap, *_ in rows:  # this judge keeps any lone candidate
        assert float(relevant.split()[0]) == pytest.approx(int(candidates), abs=0.6)
        assert gap == "+0.0 ± 0.0"


def test_emotions_reports_every_method_and_rule(run, monkeypatch):
    judge = dict.fromkeys(EKMAN, lambda texts: torch.full([len(texts)], 0.25))
    monkeypatch.setattr(emotions.emotion_judge, "scorers", lambda *_: judge)
    monkeypatch.setattr(emotions.emotion_judge, "recall", lambda *_: 0)
    output = run(emotions, f"--judge j {WRITING} 2 2")
    assert output.count(" | 0.400 ± 0.000" * 3) == 3


def test_leakage_reports_both_contrasts(run, monkeypatch):
    monkeypatch.setattr(steerx, "Scorer", lambda *_, **__: lambda texts: torch.ones(len(texts)))
    assert run(leakage, f"{WRITING} 2 2").count("| SAELogits, exclude |") == 2
