from pathlib import Path

from tests.cli.helpers import NEGATIVES, POSITIVES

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
