"""A device's first op: the trial of its kernels, and what is said when it falls back."""

import subprocess
import sys
import warnings
from types import SimpleNamespace

import pytest
import torch
from torch._subclasses import FakeTensorMode

from steerx import _C, ops
from steerx.ops import backends
from steerx.ops.trials import find_fault
from tests.ops.cases import randn

OPS = [name for name in dir(_C.CpuKernels) if not name.startswith("_") and name != "at"]
GPU = torch.device("cuda", 1)


@pytest.fixture
def unused(monkeypatch):
    monkeypatch.setattr(backends, "_in_use", {})


@pytest.fixture
def gpus(monkeypatch, unused):
    """Two imagined GPUs. Whatever would open one fails, as there is none."""

    def imagine(capability=(7, 5), driver=13000, built=True):
        cuda = SimpleNamespace(toolkit=13, architectures="sm_75 sm_120", driver_version=lambda: driver)
        monkeypatch.setattr(_C, "cuda", cuda if built else None)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)

    return imagine


def assert_falls_back_once(message):
    scores = randn(2, 100)
    with pytest.warns(UserWarning, match=message) as caught:
        results = [ops.select_candidates(scores, 5).ids for _ in range(2)]
    assert len(caught) == 1
    assert all(torch.equal(ids, scores.topk(5).indices) for ids in results)
    info = ops.build_info()
    assert info["in_use"]["cpu"] == "pytorch" and message in info["notes"][0]


def test_every_back_end_passes_its_trial(device):
    backend = backends.backend_for(torch.zeros(1, device=device))
    kernels = _C.CudaKernels if backend.name in ("cuda", "emulator") else _C.CpuKernels
    assert not backend.launch or find_fault(backend.launch, device, lambda op: hasattr(kernels, op)) is None


@pytest.mark.parametrize("faulty", OPS)
def test_a_wrong_kernel_is_not_used(monkeypatch, unused, faulty):
    def launch(op, fields):
        sound(op, fields)
        if op == faulty:
            output = fields[{"linear": 3, "sibling_attention": 4}.get(op, -1)].view(-1)
            output[output.argmax()] *= -1

    sound = backends.CPU_BACKENDS["portable"].launch
    monkeypatch.setattr(backends, "CPU_BACKENDS", {"faulty": backends.Backend("faulty", launch)})
    assert_falls_back_once(f"{faulty} differs from its definition")


def test_a_kernel_that_cannot_launch_is_not_used(monkeypatch, unused):
    def launch(op, fields):
        raise RuntimeError("no kernel image")

    monkeypatch.setattr(backends, "CPU_BACKENDS", {"faulty": backends.Backend("faulty", launch)})
    assert_falls_back_once("no kernel image")


def test_a_missing_extension_is_reported(monkeypatch, unused):
    monkeypatch.setattr(backends, "_C", None)
    assert_falls_back_once("the kernels are not built")


def test_the_trial_is_apart_from_its_caller(unused):
    scores, state = torch.zeros(1), torch.get_rng_state()
    with warnings.catch_warnings(), FakeTensorMode(), torch.autocast("cpu"), torch.device("meta"):
        warnings.simplefilter("error")
        backend = backends._first_use(torch.device("cpu"))
    assert backend.launch and backends.backend_for(scores) is backend
    assert torch.equal(torch.get_rng_state(), state)


def test_a_first_op_after_the_main_thread_has_ended():
    program = """import threading, torch, steerx.ops
def work():
    threading.main_thread().join()
    print(steerx.ops.select_candidates(torch.arange(3.0)[None], 1).ids.item())
threading.Thread(target=work).start()"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "2\n"


def test_build_info_opens_no_gpu(gpus):
    gpus()
    info = ops.build_info()
    assert info["built"][-3:] == ["cuda", "sm_75", "sm_120"]
    assert (info["in_use"]["cuda:0"], info["in_use"]["cuda:1"], info["notes"]) == ("cuda", "cuda", [])


@pytest.mark.parametrize(
    ("gpu", "cure"),
    [
        ({"built": False}, "STEERX_CUDA=1"),
        ({"driver": 12080}, "a CUDA 12 toolkit"),
        ({"capability": (7, 0)}, "Turing"),
    ],
)
def test_a_gpu_without_kernels_is_told_the_cure(gpus, gpu, cure):
    gpus(**gpu)
    assert cure in ops.build_info()["notes"][1]
    with pytest.warns(UserWarning, match=f"cuda:1.*{cure}") as caught:
        launches = [backends.backend_for(SimpleNamespace(device=GPU)).launch for _ in range(2)]
    assert len(caught) == 1 and launches == [None, None]


def test_a_capture_puts_the_trial_off(gpus, monkeypatch):
    gpus()
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    assert backends.backend_for(SimpleNamespace(device=GPU)) is backends.PYTORCH
    assert ops.build_info()["in_use"]["cuda:1"] == "cuda"


@pytest.mark.parametrize("rule", [{"top_k": 20}, {"top_p": 0.9}], ids=str)
def test_the_fallback_never_ranks_the_vocabulary(rule):
    scores = randn(2, 50_257)
    with backends.use_on_cpu(backends.PYTORCH), torch.profiler.profile(record_shapes=True) as profile:
        ops.select_candidates(scores, **rule)
    ranked = [
        event.input_shapes[0][1] for event in profile.events() if event.name in ("aten::sort", "aten::topk")
    ]
    assert 0 < max(ranked) < 5000
