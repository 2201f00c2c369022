"""Ctrl-C and a full disk, at any point of a save; Ctrl-C and exceptions, at any point of a generation."""

import gc
import itertools
import os
import sys
from contextlib import contextmanager, nullcontext

import pytest
import torch

import steerx
from tests.controls.helpers import composed_vector, length
from tests.helpers import oracle
from tests.helpers.models import tiny_model

SAVED = {
    "probe": lambda model, tokenizer: oracle.random_probe(),
    "vector": lambda model, tokenizer: composed_vector(model),
    "vector.gguf": lambda model, tokenizer: composed_vector(model),
    "processor": lambda model, tokenizer: steerx.RAD(model, tokenizer, length, beta=torch.ones(2)),
}


@contextmanager
def failing_at(number, error, counts):
    """Raise ``error`` in place of that one of the built-in calls which ``counts``. Yields their counter."""
    calls = itertools.count()

    def profile(frame, event, function):
        if event == "c_call" and counts(frame, function) and next(calls) == number:
            raise error

    sys.setprofile(profile)
    try:
        yield calls
    finally:
        sys.setprofile(None)


def touches_files(frame, function):
    return function.__name__ in ("open", "write", "tofile", "flush", "fsync", "chmod", "close", "replace")


def computes(frame, function):
    if function is torch.is_grad_enabled:  # part of torch.no_grad's own clean-up, which nothing can guard
        return False
    return isinstance(function.__self__, torch.Tensor) or function.__module__ in ("torch", "steerx._C")


@pytest.mark.parametrize("name", SAVED)
def test_ctrl_c_leaves_the_earlier_file(model, tokenizer, tmp_path, name):
    saved, path = SAVED[name](model, tokenizer), tmp_path / name
    saved.save(path)
    with failing_at(-1, None, touches_files) as calls:
        saved.save(path)
    path.write_bytes(b"earlier")
    count = next(calls)
    assert count >= 5
    for number in range(count):
        with pytest.raises(KeyboardInterrupt), failing_at(number, KeyboardInterrupt, touches_files):
            saved.save(path)
        assert os.listdir(tmp_path) == [name] and path.read_bytes() == b"earlier"


@pytest.mark.parametrize("name", SAVED)
def test_a_full_disk_leaves_the_earlier_file(model, tokenizer, tmp_path, name):
    resource = pytest.importorskip("resource")
    saved, path = SAVED[name](model, tokenizer), tmp_path / name
    saved.save(path)
    size, limits = path.stat().st_size, resource.getrlimit(resource.RLIMIT_FSIZE)
    path.write_bytes(b"earlier")
    for room in (0, 10, size // 2, size - 50, size - 1):
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))  # the kernel then refuses to write more
        try:
            with pytest.raises(OSError) as caught:
                saved.save(path)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert str(path) in str(caught.value)
        assert os.listdir(tmp_path) == [name] and path.read_bytes() == b"earlier"


@pytest.mark.parametrize(
    ("route", "positions", "error"),
    [
        ("drop-in", None, KeyboardInterrupt),
        ("drop-in", "response", ZeroDivisionError),
        ("decode", "all", KeyboardInterrupt),
        ("optimize", None, KeyboardInterrupt),
        ("optimize", "response", KeyboardInterrupt),
    ],
)
def test_a_broken_generation_leaves_the_model_as_found(route, positions, error):
    model, inputs = tiny_model("llama").train(), oracle.prompts(3, 4)
    sasa, vector = steerx.SASA(model, oracle.random_probe(), top_k=3), composed_vector(model)
    options = {"max_new_tokens": 4, "return_dict_in_generate": True, "output_scores": True}
    fast = {} if route == "drop-in" else {"custom_generate": steerx.decode, "optimize": route == "optimize"}

    def plain():
        return torch.stack(model.generate(**inputs, **options).scores)

    def steered():
        with vector.apply(model, positions=positions) if positions else nullcontext():
            return torch.stack(model.generate(**inputs, **options, **fast, logits_processor=[sasa]).scores)

    def state():
        modules = [(module.training, sorted(vars(module))) for module in model.modules()]
        return modules, model.config.to_dict(), model.config._attn_implementation, torch.is_grad_enabled()

    plain_scores, steered_scores, found = plain(), steered(), state()
    with failing_at(-1, None, computes) as calls:
        steered()
    count = next(calls)
    for number in range(1, count, count // 8):
        with pytest.raises(error) as caught, failing_at(number, error, computes):
            steered()
        assert torch.equal(plain(), plain_scores)  # while the traceback lives, as it does in a notebook
        del caught
        if not oracle.untouched(model):
            gc.collect()
        assert oracle.untouched(model) and state() == found
    torch.testing.assert_close(steered(), steered_scores)
