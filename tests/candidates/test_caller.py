"""A transformers whose private names have changed gives the exact result, or a clear error."""

import inspect

import pytest
import torch
from transformers import GenerationMixin
from transformers.generation import GenerationMode, utils

import steerx
from tests.helpers.decoding import Recorder
from tests.helpers.oracle import prompts
from tests.vectors.helpers import random_vector

RENAMED = [
    ("generate", "batch_size", True),
    ("generate", "input_ids_length", True),
    ("generate", "input_ids", False),
    ("generate", "model_kwargs", False),
    ("_sample", "model_kwargs", True),
    ("_beam_search", "flat_running_sequences", True),
    ("_sample", None, True),  # the method itself
]


def rename(monkeypatch, method, variable):
    function = inspect.unwrap(getattr(GenerationMixin, method))
    if variable is None:
        monkeypatch.setattr(GenerationMixin, "_loop", function, raising=False)
        monkeypatch.setattr(GenerationMixin, method, lambda self, input_ids, **options: None)
        for mode in (GenerationMode.SAMPLE, GenerationMode.GREEDY_SEARCH):
            monkeypatch.setitem(utils.GENERATION_MODES_MAPPING, mode, "_loop")
        return
    code = function.__code__
    assert variable in (*code.co_varnames, *code.co_cellvars)
    names = {
        field: tuple("renamed" if name == variable else name for name in getattr(code, field))
        for field in ("co_varnames", "co_cellvars")
    }
    monkeypatch.setattr(function, "__code__", code.replace(**names))


@pytest.mark.parametrize(("method", "variable", "followed"), RENAMED)
def test_renames(llama, probe, monkeypatch, method, variable, followed):
    options, vector = {**prompts(6, 2), "max_new_tokens": 4}, random_vector()
    sasa = steerx.SASA(llama, probe, top_k=3)

    def independent():
        streamer = Recorder()
        steerx.generate(llama, **options, control=sasa, streamer=streamer)
        with vector.apply(llama, [1.0, -2.0], positions="response"):
            texts = [llama.generate(**options, use_cache=False)]
        texts += [
            steerx.generate(llama, **options, control=sasa, **way)
            for way in ({"num_beams": 2}, {"use_cache": False})
        ]
        return streamer.events, [text.tolist() for text in texts]

    def dropped_in():
        return [llama.generate(**options, logits_processor=[sasa], num_beams=beams) for beams in (1, 2)]

    expected = independent(), dropped_in()
    rename(monkeypatch, method, variable)
    assert independent() == expected[0]
    if followed:
        torch.testing.assert_close(dropped_in(), expected[1])
    else:
        with pytest.raises(RuntimeError, match=rf"no variable {variable}\. Use steerx\.generate"):
            dropped_in()
