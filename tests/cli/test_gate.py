from pathlib import Path

from tests.cli.helpers import NEGATIVES, POSITIVES
from tests.helpers.models import tiny_model, tiny_tokenizer

GREEDY = "--temperature 0 --tokens 8 --prompts mixed.txt --json"


def test_a_gated_control_steers_the_prompts_that_are_like_the_positives(cli):
    Path("mixed.txt").write_text(f"{POSITIVES[0]}\n{NEGATIVES[0]}\n")
    found = cli("gate sasa --model chat --data data.csv --positive yes --threshold 0.6 --out gated --json")
    assert (found["kind"], found["strength"], found["settings"]["gate"]["threshold"]) == ("SASA", 30, 0.6)
    plain, steered, gated = (
        cli(f"generate --model chat {control} {GREEDY}")
        for control in ("", "--control sasa", "--control gated")
    )
    assert plain[0] != steered[0] and plain[1] != steered[1]
    assert gated == [steered[0], plain[1]]
    assert "exists" in cli("gate sasa --model chat --probe sasa --out gated", fails=True)
    assert "gate" in cli("gate vector --model chat --probe sasa --out gated --force")


def test_a_gate_is_not_fitted_on_labelled_answers(cli):
    rows = [
        f"Hi,{text},{label}" for label, texts in (("yes", POSITIVES), ("no", NEGATIVES)) for text in texts
    ]
    Path("answers.csv").write_text("\n".join(["prompt,response,label", *rows]))
    error = cli("gate sasa --model chat --data answers.csv --positive yes --out gated", fails=True)
    assert "prompts with answers" in error and not Path("gated").exists()


def test_force_does_not_replace_the_probe_that_is_read(cli):
    before = Path("sasa/control.safetensors").read_bytes()
    assert "one of the inputs" in cli("gate vector --model chat --probe sasa --out sasa --force", fails=True)
    assert Path("sasa/control.safetensors").read_bytes() == before


def test_allow_transfer_covers_the_probe_too(cli):
    for part in tiny_model("llama", seed=1), tiny_tokenizer():
        part.save_pretrained("other")
    gate = "gate vector --model other --probe sasa --out gated"
    assert "--allow-transfer" in cli(gate, fails=True)
    cli(f"{gate} --allow-transfer")
    cli("generate --model other --control gated --tokens 1 Hi")
