"""Ctrl-C in the middle of installing or removing handlers leaves a model that behaves as before."""

import gc
import linecache
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import steerx
from tests.helpers import oracle
from tests.helpers.models import tiny_model

_BOOKKEEPING = ("intercept.py", "cleanup.py", "contextlib.py")


def interrupted(work, place, visit):
    """Run ``work`` with a KeyboardInterrupt at that visit of a place. Gives the error, and all visits."""
    visits = {}

    def trace(frame, event, _):
        if not frame.f_code.co_filename.endswith(_BOOKKEEPING) or frame.f_code.co_name == "__call__":
            return None
        here = frame.f_code, frame.f_lineno
        # The interpreter looks for signals on entering a function and in loops, and never as a with ends.
        if event == "call" or (
            event == "line" and "_lock" not in linecache.getline(here[0].co_filename, here[1])
        ):
            visits[here] = visits.get(here, 0) + 1
            if here == place and visits[here] == visit:
                raise KeyboardInterrupt
        return trace

    sys.settrace(trace)
    try:
        work()
    except KeyboardInterrupt as error:
        return error, visits
    finally:
        sys.settrace(None)
        torch.set_grad_enabled(True)  # torch's own no_grad can be interrupted too
    return None, visits


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("route", [{}, {"custom_generate": steerx.decode}], ids=["drop-in", "decode"])
def test_an_interrupt_at_each_line_of_the_bookkeeping(route):
    model, inputs = tiny_model("gpt2", num_hidden_layers=1), oracle.prompts(3)
    probe = steerx.Probe(oracle.random_probe().weight, 0.0, steerx.Site("block_output", 0))
    sasa, plain = steerx.SASA(model, probe, top_k=2), model(**inputs).logits

    def work():
        return model.generate(**inputs, logits_processor=[sasa], max_new_tokens=2, **route)

    def interrupt_everywhere():
        for place, count in interrupted(work, None, 0)[1].items():
            for visit in {1, count}:
                errors.append(interrupted(work, place, visit)[0])  # a notebook keeps the traceback
                logits = model(**inputs).logits
                assert torch.equal(logits, plain)
                torch.autograd.grad(logits.sum(), [*model.parameters()])  # raises if one has been bypassed
        assert sum(error is not None for error in errors) > 100 and torch.equal(work(), expected)

    expected, errors = work(), []
    with ThreadPoolExecutor(
        1
    ) as pool:  # a tracer that raises in an except clause upsets its thread's exc_info
        pool.submit(interrupt_everywhere).result()
    errors.clear()
    gc.collect()
    assert torch.is_grad_enabled() and oracle.untouched(model)
