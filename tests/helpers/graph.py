"""Without a GPU, a recorder of tensor operations stands in for a CUDA graph."""

from unittest import mock

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import steerx
from steerx.decoding.graph import step as graph
from steerx.decoding.graph.capture import DeviceOnly, rehearse
from steerx.hf import linears
from steerx.ops import attention


class Tape(DeviceOnly):
    """Replays recorded operations on the same tensors and runs no Python, as a CUDA graph does."""

    def __init__(self, device):
        super().__init__(device)
        self.operations = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = super().__torch_dispatch__(func, types, args, kwargs)
        self.operations.append((func, args, kwargs or {}, result))
        return result

    def replay(self):
        now = {}
        for func, args, kwargs, recorded in self.operations:
            args, kwargs = tree_map_only(torch.Tensor, lambda t: now.get(id(t), t), (args, kwargs))
            for old, new in zip(tree_leaves(recorded), tree_leaves(func(*args, **kwargs)), strict=True):
                now[id(old)] = new


def record(step, device):
    step()
    rehearse(step, tape := Tape(device))
    return tape.replay


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request, monkeypatch):
    if request.param == "cpu":
        monkeypatch.setattr(graph, "can_capture", lambda device: True)
        monkeypatch.setattr(graph, "capture", record)
        # The CPU kernels of the forward are called directly, where no tape sees them.
        monkeypatch.setattr(linears, "_HANDLERS", {})
        monkeypatch.setattr(attention, "is_plain", lambda _: False)
    elif not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")
    monkeypatch.setattr(graph, "_BUCKET", 32)
    monkeypatch.setattr(graph, "capture", mock.Mock(wraps=graph.capture))
    return request.param


def compare(model, inputs, **options):
    """The graph writes what transformers' loop writes."""
    inputs = {name: tensor.to(model.device) for name, tensor in inputs.items()}
    output = steerx.generate(model, **inputs, **options, optimize=True)
    assert isinstance(graph._graphs[getattr(model, "get_base_model", lambda: model)()], graph._Graph)
    options.pop("streamer", None)
    assert torch.equal(output, model.generate(**inputs, **options))
    return output
