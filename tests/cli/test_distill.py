from pathlib import Path

import pytest

pytestmark = pytest.mark.filterwarnings("ignore:the head keeps only")
SMALL = "--states 200 --rank 4 --tokens 8 --prompts prompts.txt"


def test_a_saved_control_becomes_a_head_that_other_commands_take(cli):
    result = cli(f"distill sasa --model base {SMALL} --out fast --json")
    assert (result["teacher"], result["strength"], result["states"]) == ("SASA", 30, 200)
    assert cli("inspect fast --json")["settings"]["report"]["kept"] == result["kept"]
    write = "generate --model base --prompts prompts.txt --tokens 12"
    assert cli(f"{write} --control fast") != cli(write)


def test_a_stack_with_a_classifier(cli):
    out = cli(f"distill sasa classifier --label 1 --method rad --model base {SMALL} --out fast")
    assert "SASA + RAD" in out and "at strength 1." in out


def test_nothing_is_lost_or_written_on_a_mistake(cli):
    teacher = Path("sasa/control.safetensors").read_bytes()
    assert "one of the inputs" in cli(f"distill sasa --model base {SMALL} --out sasa --force", fails=True)
    assert "already as fast" in cli(f"distill vector --model base {SMALL} --out fast", fails=True)
    assert Path("sasa/control.safetensors").read_bytes() == teacher and not Path("fast").exists()
