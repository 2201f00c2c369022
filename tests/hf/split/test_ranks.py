"""Two CPU processes on loopback. They are launched once, and each test reads their results."""

import os
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.helpers.models import tiny_model
from tests.helpers.uses import USES, assert_close
from tests.hf.split.worker import PARALLEL, SHARED, probe


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    for name in PARALLEL:
        tiny_model(name).save_pretrained(folder / name)
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    env = {**os.environ, "GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    workers = [
        subprocess.Popen(
            [sys.executable, "-m", "tests.hf.split.worker", folder, rank],
            cwd=Path(__file__).parents[3],
            env={**env, "RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": "2"},
        )
        for rank in "01"
    ]
    try:
        assert [worker.wait(400) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()
    first, second = (pickle.loads((folder / f"{rank}.pickle").read_bytes()) for rank in "01")
    return {name: (first[name], second[name]) for name in first}


def agreed(pair):
    assert not any(isinstance(result, str) for result in pair), pair
    torch.testing.assert_close(*pair, atol=0, rtol=0)
    return pair[0]


@pytest.mark.parametrize("name", SHARED)
def test_shared_work_is_one_process_s(results, name):
    torch.testing.assert_close(agreed(results[name]), SHARED[name](None), atol=1e-6, rtol=1e-6)


def test_ranks_read_half_each_and_the_judge_is_asked_once(results):
    assert results["rows read"] == (6, 6)
    assert results["times judged"] == (1, 0)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("overflow", "ValueError: model gave NaN or infinite torch.float32 states for negatives[7]"),
        ("local failure", "the disk went away"),
        ("own examples", "ValueError: with group, every rank must pass all the examples"),
        ("no latent", "NoLatentFitsError: no latent fits"),
        *(
            (f"{name} by ranks of one model", "ValueError: group: these")
            for name in ("fit", "complete", "sweep")
        ),
    ],
)
def test_every_rank_gets_the_error(results, name, message):
    assert all(message in result for result in results[name]), results[name]


def test_group_must_be_a_group():
    with pytest.raises(TypeError, match="process group or None"):
        probe(True)


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("name", PARALLEL)
def test_a_tensor_parallel_model_gives_the_whole_one_s_results(results, name, use):
    assert_close(agreed(results[name, use]), USES[use](tiny_model(name)))
