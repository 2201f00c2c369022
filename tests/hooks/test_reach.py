"""Whom a with block steers, and what it leaves alone."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.testing import assert_close
from tqdm import TMonitor, tqdm

import steerx
from tests.helpers import oracle
from tests.helpers.models import tiny_model
from tests.vectors.helpers import by_hand, logits_of, random_vector

VECTOR = 3 * random_vector()
INPUTS = oracle.prompts(4)
STARTERS = threading.Thread.start, ThreadPoolExecutor.submit


@pytest.fixture
def outcome(llama):
    """A function that generates, and says how its text came out."""

    def write():
        return tuple(llama.generate(**INPUTS, max_new_tokens=4, use_cache=False)[0].tolist())

    names = {write(): "plain"}
    with by_hand(llama, VECTOR, 1.0, "response", 4):
        names[write()] = "steered"
    assert len(names) == 2
    yield lambda: names.get(write())
    assert oracle.untouched(llama) and not {"generate", "prepare_inputs_for_generation"} & vars(llama).keys()
    assert (threading.Thread.start, ThreadPoolExecutor.submit) == STARTERS


def steering(model, **options):
    return VECTOR.apply(model, positions="response", **options)


def in_a_thread(work):
    results = []
    thread = threading.Thread(target=lambda: results.append(work()))
    thread.start()
    return lambda: thread.join(60) or results[0]


@pytest.mark.parametrize(("this_thread", "expected"), [(None, "plain"), (True, "plain"), (False, "steered")])
def test_other_callers_and_the_threads_that_they_start_meanwhile(llama, outcome, this_thread, expected):
    opened = threading.Event()
    other = in_a_thread(lambda: opened.wait(60) and (outcome(), in_a_thread(outcome)()))
    with steering(llama, this_thread=this_thread):
        opened.set()
        assert other() == (expected, expected)
        assert outcome() == "steered"


def test_a_thread_started_in_the_block_stays_steered_after_it(llama, outcome):
    closed = threading.Event()
    with steering(llama):
        streamer = in_a_thread(lambda: closed.wait(60) and (outcome(), in_a_thread(outcome)()))
    assert outcome() == in_a_thread(outcome)() == "plain"
    closed.set()
    assert streamer() == ("steered", "steered")


def test_a_pools_jobs_are_steered_and_not_its_workers(llama, outcome):
    opened, closed = threading.Event(), threading.Event()
    with ThreadPoolExecutor(1) as pool:
        other = in_a_thread(lambda: opened.wait(60) and pool.submit(outcome).result())
        with steering(llama):
            assert pool.submit(outcome).result() == "steered"  # which starts the worker
            opened.set()
            assert other() == "plain"
            late = pool.submit(lambda: closed.wait(60) and outcome())
            assert pool.submit(outcome).cancel()
        closed.set()
        assert (late.result(), pool.submit(outcome).result()) == ("steered", "plain")


def test_asyncio_tasks(llama, outcome):
    async def steered(opened, done):
        with steering(llama):
            opened.set()
            await done.wait()
            return outcome(), await asyncio.to_thread(outcome)

    async def plain(opened, done):
        await opened.wait()
        results = outcome(), await asyncio.to_thread(outcome)
        done.set()
        return results

    async def both():
        events = asyncio.Event(), asyncio.Event()
        return await asyncio.gather(steered(*events), plain(*events))

    assert asyncio.run(both()) == [("steered", "steered"), ("plain", "plain")]


def test_a_progress_bars_monitor_does_not_keep_the_hooks(llama, outcome):
    with steering(llama):
        monitor = TMonitor(tqdm, 10)
        assert outcome() == "steered"
    assert oracle.untouched(llama)
    monitor.exit()


def test_control_steers_its_own_call_alone(llama, outcome):
    seen = []

    def meanwhile(_, scores):
        seen.append(in_a_thread(outcome)())
        return scores

    steerx.generate(llama, **INPUTS, control=VECTOR, logits_processor=[meanwhile], max_new_tokens=2)
    assert seen == ["plain", "plain"]


@pytest.mark.parametrize("form", ["model", "forward", "blocks"])
def test_other_models_stay_compiled(llama, form):
    runs = []

    def backend(graph, _):
        return lambda *args: runs.append(1) or graph(*args)

    inputs, other = {**INPUTS, "use_cache": False}, torch.compile(lambda x: x + 1, backend=backend)
    with by_hand(llama, VECTOR):
        expected = logits_of(llama, inputs)
    if form == "forward":
        llama.forward = torch.compile(llama.forward, backend=backend, fullgraph=True)
    for module in {"model": [llama], "blocks": llama.model.layers}.get(form, []):
        module.compile(backend=backend)
    plain = logits_of(llama, inputs)
    with VECTOR.apply(llama):
        runs.clear()
        assert_close(logits_of(llama, inputs), expected)
        other(torch.ones(1))
        assert len(runs) == 1
    assert torch.equal(logits_of(llama, inputs), plain) and len(runs) > 1
    torch.compiler.reset()


def test_a_block_in_which_the_model_never_runs_says_so(llama):
    with pytest.warns(UserWarning, match="steered nothing.*control="), VECTOR.apply(llama):
        logits_of(tiny_model("llama"), INPUTS)


def test_an_edit_whose_block_is_skipped_is_an_error(llama):
    vector = random_vector(blocks=[0, 1])
    with pytest.raises(ValueError, match=r"blocks \[1\] did nothing"), vector.apply(llama):
        llama.config.num_hidden_layers = 1
        logits_of(llama, INPUTS)
    assert oracle.untouched(llama)
