import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import steerx

COMMANDS = [
    "fit --model base --data data.csv --positive yes --method diffmean --batch-size 8 --out {}/fit",
    "generate --model base --control sasa --prompts prompts.txt --tokens 3 --batch-size 1 --out {}/out.jsonl",
    "sweep --model base --control sasa --prompts prompts.txt --tokens 3 --batch-size 2 --strengths 9",
]
# One launch for all three, since each would spend most of its time on imports.
SCRIPT = """
import signal, sys
signal.alarm(120)  # a rank that hangs must not outlive the test
from steerx.cli import main
sys.exit(any(main([*command.split(), "--json", "--device", "cpu"]) for command in sys.argv[1:]))
"""


def documents(text):
    while text:
        document, end = json.JSONDecoder().raw_decode(text)
        text = text[end:].lstrip()
        yield document


def test_two_ranks_give_what_one_process_gives(cli, llama):
    fit, _, sweep = (cli(f"{command.format('one')} --json --device cpu") for command in COMMANDS)
    whole = Path("one/out.jsonl").read_bytes()
    Path("two").mkdir()
    Path("two/out.jsonl").write_bytes(whole[: whole.index(b"\n") + 9])
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launch = f"-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}"
    commands = [command.format("two") for command in COMMANDS]
    environment = {**os.environ, "PYTHONPATH": str(Path(steerx.__file__).parents[1]), "OMP_NUM_THREADS": "1"}
    result = subprocess.run(
        [sys.executable, *launch.split(), "--no-python", sys.executable, "-c", SCRIPT, *commands],
        capture_output=True,
        text=True,
        env=environment,
    )
    assert result.returncode == 0, result.stderr
    shared_fit, bulk, shared_sweep = documents(result.stdout)
    assert shared_fit["fit"] == fit["fit"] and shared_fit["strength"] == pytest.approx(
        fit["strength"], rel=0.01
    )
    torch.testing.assert_close(*(steerx.load(f"{name}/fit", llama).directions for name in ("one", "two")))
    assert bulk["new"] == 4 and Path("two/out.jsonl").read_bytes() == whole
    assert shared_sweep["rows"][0]["samples"] == sweep["rows"][0]["samples"]
