import json
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

import steerx
from steerx.cli import heldout, record
from steerx.fitting import assessing, trials
from steerx.fitting.trials import Examiner
from steerx.saelogits import EntailmentJudge
from steerx.tables import Contrast
from tests.cli.helpers import NEGATIVES, POSITIVES, PROMPTS
from tests.helpers.models import tiny_tokenizer
from tests.probe.helpers import random_texts
from tests.saelogits import planted

AUTO = "fit --model base --data data.csv --positive YES --out new/fit"
FIT = AUTO.replace("fit", "fit --method probe", 1)


@pytest.fixture(autouse=True)
def short_trials(monkeypatch):
    monkeypatch.setattr(trials, "_FACT_TOKENS", 1)
    make = Examiner.make
    monkeypatch.setattr(
        Examiner, "make", lambda *given, **more: replace(make(*given, **more), max_new_tokens=3)
    )


@pytest.fixture
def calibrations(monkeypatch):
    """Stands in for the slow step, and keeps its arguments."""
    calls = []

    def calibrate(model, tokenizer, control, prompts, kl, **settings):
        calls.append({"prompts": prompts, "kl": kl, **settings})
        return 7.0

    monkeypatch.setattr(steerx, "calibrate", calibrate)
    return calls


def test_a_probe_is_fitted_on_all_the_data_and_calibrated(cli, llama, monkeypatch):
    calibrate = partial(steerx.calibrate, samples=4, max_new_tokens=4)
    monkeypatch.setattr(steerx, "calibrate", calibrate)
    found = cli(f"{FIT} --prompts prompts.txt --kl 0.1 --json --no-progress")
    assert cli.err == ""
    sasa = steerx.SASA(llama, steerx.Probe.fit(llama, tiny_tokenizer(), POSITIVES, NEGATIVES))
    saved = steerx.load("new/fit", llama)
    torch.testing.assert_close(saved.value.probe.weight, sasa.value.probe.weight)
    expected = calibrate(llama, tiny_tokenizer(), sasa, PROMPTS, 0.1, chat=False)
    assert saved.beta == found["strength"] == pytest.approx(expected, rel=1e-3)
    assert found["fit"]["examples"] == {"yes": 20, "no": 20} and found["fit"]["kl"] == 0.1
    assert len(found.pop("samples")) == 4 and found == cli("inspect new/fit --json")
    assert "1.00 on held-out texts: 4 of 4 positives and 4 of 4 negatives" in cli("inspect new/fit")


@pytest.mark.parametrize(("model", "space", "form"), [("base", " ", "raw"), ("chat", "", "chat_completion")])
def test_pairs_are_read_after_their_prompts(cli, llama, calibrations, model, space, form):
    rows = list(zip(PROMPTS, POSITIVES, NEGATIVES, strict=False))
    lines = ["prompt\tpositive\tnegative", *map("\t".join, rows)]
    Path("pairs.tsv").write_text("\n".join(lines), encoding="utf-8")
    found = cli(f"fit --model {model} --data pairs.tsv --method diffmean --layers 0,-1 --out v --json")
    texts = ([space + text for text in side[:5]] for side in (POSITIVES, NEGATIVES))
    vector = steerx.SteeringVector.fit(
        llama, tiny_tokenizer(), *texts, "all", prompts=PROMPTS, prompt_format=form
    )
    torch.testing.assert_close(steerx.load("v", llama).directions, vector.directions)
    assert calibrations[0]["prompts"] == PROMPTS and found["strength"] == 7


def test_a_prompt_column_beside_a_file_of_prompts_may_be_none_but_not_mistyped(cli, calibrations):
    rows = map(",".join, zip("ABCDE", POSITIVES, NEGATIVES, strict=False))
    Path("pairs.csv").write_text("\n".join(["prompt,positive,negative", *rows]))
    fit = "fit --model base --data pairs.csv --method diffmean --prompts prompts.txt --out v --prompt-column"
    assert "needs the columns 'qeustion'" in cli(f"{fit} qeustion", fails=True)
    cli(f"{fit} none")
    assert calibrations[0]["prompts"] == PROMPTS


@pytest.mark.parametrize("size", [2, 4])
def test_two_small_text_files(cli, calibrations, size):
    Path("glad.txt").write_text("\n".join(POSITIVES[:size]))
    Path("glum.txt").write_text("\n".join(NEGATIVES[:size]))
    found = cli("fit --model chat --data glad.txt glum.txt --method probe --out glad --json")["fit"]
    assert found["examples"] == {"glad": size, "glum": size}
    assert (found["held_out"] is None) == (size == 2)
    assert "Tell me about the ocean." in calibrations[0]["prompts"]


@pytest.mark.parametrize("method", ["probe", "diffmean"])
def test_accuracy_is_high_only_if_the_labels_have_a_meaning(cli, calibrations, method):
    assert cli(f"{FIT}1 --method {method} --json")["fit"]["held_out"]["accuracy"] > 0.8
    texts = random_texts(100, "abcdefghijklmnop", seed=0)
    rows = [f"{text},{'yes' if place % 2 else 'no'}" for place, text in enumerate(texts)] * 3
    Path("data.csv").write_text("\n".join(["text,label", *rows]))
    assert cli(f"{FIT} --method {method} --json")["fit"]["held_out"]["accuracy"] < 0.7


def test_pairs_and_duplicates_stay_on_one_side():
    numbers = [str(number % 40) for number in range(60)]
    data = Contrast([f"+{n}" for n in numbers], [f"-{n}" for n in numbers], True, numbers)
    fitted, held = heldout.split(data)
    assert len(held.prompts) == 12 and {*held.prompts} ^ {*fitted.prompts} == {*numbers}
    for part in fitted, held:
        assert [text[1:] for text in part.positives] == [text[1:] for text in part.negatives] == part.prompts


def test_sae(cli, calibrations, monkeypatch):
    model, tokenizer, sae = planted.planted()
    for part in model, tokenizer:
        part.save_pretrained("planted")
    Path("sae").mkdir()
    weights = {"W_enc": sae.W_dec.T.contiguous(), "W_dec": sae.W_dec.clone(), "b_enc": -torch.ones(64)}
    save_file({**weights, "b_dec": torch.zeros(sae.width)}, "sae/sae_weights.safetensors")
    Path("sae/cfg.json").write_text(json.dumps({"hook_name": "blocks.0.hook_resid_post"}))
    monkeypatch.setattr(EntailmentJudge, "load", lambda self: None)
    monkeypatch.setattr(EntailmentJudge, "fits", lambda _, topic, rows: [r.tokens[0] in topic for r in rows])
    options = "--data data.csv --positive yes --method sae --sae sae --concept ab --exclude b"
    found = cli(f"fit --model planted {options} --out v --json")
    assert [row["latent"] for row in found["composition"]] == [planted.LATENT["a"]]
    assert f"latent {planted.LATENT['a']}" in cli("inspect v")


def test_an_unreachable_budget_is_lowered(cli, monkeypatch):
    monkeypatch.setattr(steerx, "calibrate", partial(steerx.calibrate, samples=2, max_new_tokens=3))
    found = cli(f"{FIT} --kl 1000 --json")
    assert "warning: --kl 1000 is out of reach" in cli.err and 0 < found["fit"]["kl"] < 10


def test_a_failed_calibration_keeps_the_fit(cli):
    Path("long.txt").write_text("a" * 600)
    assert "512 positions. The fit is saved in new/fit" in cli(f"{FIT} --prompts long.txt", fails=True)
    found = cli("inspect new/fit --json")["fit"]
    assert found["kl"] is None and found["held_out"]["accuracy"] == 1
    cli("generate --model base --control new/fit --tokens 1 Hi")
    assert "calibration of new/fit did not finish" in cli.err


def test_only_force_replaces_a_control_and_it_spares_other_files(cli, calibrations):
    control, notes = Path("sasa/control.safetensors"), Path("sasa/notes.txt")
    before = control.read_bytes()
    notes.write_text("mine")
    options = "--data data.csv --positive no --method probe --out"
    assert "exists" in cli(f"fit --model ./absent {options} sasa", fails=True)
    assert "not a folder" in cli(f"fit --model ./absent {options} data.csv --force", fails=True)
    assert "absent" in cli(f"fit --model ./absent {options} sasa --force", fails=True)
    assert control.read_bytes() == before
    assert cli(f"fit --model base {options} sasa --force --json")["strength"] == 7
    assert notes.read_text() == "mine"
    control.write_bytes(before)
    assert cli("inspect sasa --json")["fit"] is None  # the record is another control's


def test_pairs_whose_answers_differ_only_by_their_prompts(cli, calibrations):
    answers = [("True", "False"), ("False", "True")] * 10
    rows = [",".join([prompt, *pair]) for prompt, pair in zip(POSITIVES, answers, strict=True)]
    Path("pairs.csv").write_text("\n".join(["prompt,positive,negative", *rows]))
    assert (
        cli("fit --model base --data pairs.csv --method probe --out v --json")["fit"]["held_out"]["positives"]
        == 4
    )


def test_the_default_chooses_and_shows_its_stages_answers_figures_and_verdict(cli, llama):
    shown = cli(f"{AUTO} --prompts prompts.txt")
    assert "Reading the examples ...\n" in cli.err and "Testing the leaders ...\n" in cli.err
    found = cli("inspect new/fit --json")["fit"]
    (chosen,) = (trial for trial in found["choice"]["trials"] if trial["chosen"])
    assert found["method"] == "auto" and chosen["strength"] == steerx.load("new/fit", llama).strength
    assert sum(prompt in shown for prompt in PROMPTS) == 4 and "refusals" in shown
    assert "Nothing worked" in shown  # a random model answers nothing
    assert not any(prompt in Path("new/fit/steerx-fit.json").read_text() for prompt in PROMPTS)
    cli("generate --control new/fit --tokens 1 Hi")
    assert "did not finish" not in cli.err


def test_an_instruction_is_trained_with_the_users_system_prompt_and_prompts(cli, llama, monkeypatch):
    calls, train = [], steerx.SteeringVector.from_instruction

    def quick(*given, **options):
        calls.append(options)
        return train(*given, **options, steps=1, max_new_tokens=2)

    monkeypatch.setattr(steerx.SteeringVector, "from_instruction", quick)
    found = cli("fit --model chat --instruction Shout. --system Hi. --prompts prompts.txt --out loud --json")
    assert (calls[0]["system"], calls[0]["prompts"]) == ("Hi.", PROMPTS)
    assert steerx.load("loud", llama).strength == 1 and found["fit"]["instruction"] == "Shout."
    names = [trial["name"] for trial in found["fit"]["choice"]["trials"]]
    assert names == ["plain", "instruction in the prompt", "trained vector"]
    assert "Shout." in cli("inspect loud")


@pytest.mark.parametrize(
    "options",
    ["", "--instruction x --data data.csv", "--instruction x --method probe", "--data data.csv --concept x"],
)
def test_options_that_do_not_go_together(cli, options):
    with pytest.raises(SystemExit, match="2"):
        cli(f"fit --model base --out new {options}")


def test_force_keeps_the_old_control_until_the_new_one_is_finished(cli, llama, monkeypatch):
    before, command = Path("sasa/control.safetensors").read_bytes(), f"{FIT} --out sasa --force"
    Path("long.txt").write_text("a" * 600)
    assert f"saved in {Path('sasa/steerx-unfinished')}" in cli(f"{command} --prompts long.txt", fails=True)
    assert Path("sasa/control.safetensors").read_bytes() == before
    assert isinstance(steerx.load("sasa/steerx-unfinished", llama), steerx.SASA)

    def fail(*given):
        raise RuntimeError("out of memory")

    monkeypatch.setattr(steerx, "calibrate", lambda *given, **options: 7.0)
    monkeypatch.setattr(assessing, "assess_examples", fail)
    assert cli(f"{command} --json")["strength"] == 7 and "saved, but could not be tried" in cli.err
    assert not Path("sasa/steerx-unfinished").exists()


def test_a_fit_that_cannot_be_written_is_kept_elsewhere(cli, llama, monkeypatch, tmp_path):
    save = record.save

    def full(folder, *more):
        if folder.name == "fit":
            raise OSError("the disk is full")
        save(folder, *more)

    monkeypatch.setattr(record, "save", full)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    assert isinstance(steerx.load(cli(FIT, fails=True).split()[-1], llama), steerx.SASA)


def test_a_version_1_record_still_opens(cli):
    old = {"method": "probe", "examples": {"yes": 2, "no": 3}, "held_out": None, "kl": 0.3}
    digest = record.digest(Path("sasa/control.safetensors"))
    Path("sasa/steerx-fit.json").write_text(json.dumps({**old, "control_sha256": digest}))
    assert cli("inspect sasa --json")["fit"] == {**old, "instruction": None, "choice": None, "finished": True}
    assert "yes (2) against no (3)" in cli("inspect sasa")
