"""The ops as torch sees them: opcheck, compilation, autograd, modes, threads and CUDA graphs."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

from steerx import ops
from steerx.ops import backends
from tests.ops.cases import randn

NAMES = ["select_candidates", "candidate_margins", "shift_logits", "head_shift"]


def step(scores, states, weight, beta=2.0):
    candidates = ops.select_candidates(scores, states.shape[1], top_p=0.9)
    values = ops.candidate_margins(states, weight, 0.5, candidates.counts)
    embeddings = scores[0, :, None] * weight
    headed = ops.head_shift(scores, states[:, 0], embeddings, scores, None, beta, 6, normalize="center")
    return ops.shift_logits(scores, candidates, values, beta, "softmax"), headed, values, *candidates


def step_inputs(device="cpu", batch=2, vocab=300, seed=0):
    return [randn(*shape, seed=seed).to(device) for shape in [(batch, vocab), (batch, 6, 24), (24,)]]


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize("name", NAMES)
def test_opcheck(device, name):
    scores, states, weight = (tensor.requires_grad_() for tensor in step_inputs(device))
    _, _, values, ids, top_scores, counts = step(scores, states, weight)
    arguments = {
        "select_candidates": (scores, 5, 0.8, False),
        "candidate_margins": (states, randn(3, 24).to(device), randn(3).to(device), 0.0, counts),
        "shift_logits": (scores, ids, top_scores, counts, values, None, 2.0, "center", True, False),
        "head_shift": (
            scores,
            states[:, 0],
            randn(300, 24).to(device),
            scores,
            counts % 2,
            None,
            2.0,
            5,
            0.8,
            True,
            3,
            "center",
            True,
        ),
    }
    torch.library.opcheck(getattr(torch.ops.steerx, name).default, arguments[name])


@pytest.mark.parametrize("dynamic", [False, True])
def test_compiles_as_one_graph(device, dynamic):
    torch.compiler.reset()
    compiled = torch.compile(step, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    for batch, vocab, beta in [(2, 300, 2.0), (3, 517, -1.0)]:
        inputs = step_inputs(device, batch, vocab)
        assert_same(compiled(*inputs, beta), step(*inputs, beta))


def test_outputs_never_require_grad(device):
    inputs = step_inputs(device)
    outputs = step(*(tensor.clone().requires_grad_() for tensor in inputs))
    assert not any(output.requires_grad for output in outputs)
    with torch.inference_mode():
        assert_same(step(*inputs), outputs)


def test_tracers_record_the_ops():
    traced = make_fx(lambda *inputs: step(*inputs))(*step_inputs())
    assert all(f"steerx.{name}" in traced.code for name in NAMES)
    assert_same(traced(*step_inputs(seed=1)), step(*step_inputs(seed=1)))


def test_profiler_sees_the_ops():
    with torch.autograd.profiler.profile() as profile:
        step(*step_inputs())
    assert {f"steerx::{name}" for name in NAMES} <= {event.name for event in profile.function_events}


def test_shapes_without_data():
    expected = [(output.shape, output.dtype) for output in step(*step_inputs())]
    assert [(output.shape, output.dtype) for output in step(*step_inputs("meta"))] == expected
    inputs = step_inputs()
    with FakeTensorMode() as mode:
        assert [(output.shape, output.dtype) for output in step(*map(mode.from_tensor, inputs))] == expected


def test_default_device_and_dtype_do_not_matter():
    inputs = step_inputs()
    expected = step(*inputs)
    torch.set_default_dtype(torch.float64)
    try:
        assert_same(step(*inputs), expected)
        with torch.device("meta"):
            outputs = step(*inputs)
        with backends.use_on_cpu(backends.PYTORCH):
            torch.testing.assert_close(step(*inputs), expected)
    finally:
        torch.set_default_dtype(torch.float32)
    assert_same(outputs, expected)


def test_lazily_negated_views_are_resolved():
    inputs = step_inputs()
    assert_same(step(*(torch._neg_view(-tensor) for tensor in inputs)), step(*inputs))


@pytest.mark.parametrize("batch", [1, 3])
def test_threads_change_nothing(cpu_kernels, two_threads, batch):
    def run(seed):
        scores, *rest = step_inputs(batch=batch, vocab=70001, seed=seed)
        return *step(scores, *rest), *ops.select_candidates(5 * scores, top_p=0.7)

    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(run, range(6)))
    for threads in (1, 5):
        torch.set_num_threads(threads)
        assert_same([run(seed) for seed in range(6)], results)


def test_flushed_denormals_end_the_search(cpu_kernels):
    scores = (randn(1, 5000) * 3).round() * 1e-44
    if not torch.set_flush_denormal(True):
        pytest.skip("this processor cannot flush denormals")
    try:
        ids = ops.select_candidates(scores, 7).ids
    finally:
        torch.set_flush_denormal(False)
    assert ids.tolist() == [list(range(7))]


def test_build_info():
    info = ops.build_info()
    assert "portable" in info["built"]
    capability = torch.backends.cpu.get_cpu_capability().lower()
    assert info["in_use"]["cpu"] == (capability if capability in ("avx512", "avx2") else "portable")
    assert not [note for note in info["notes"] if note.startswith("cpu")]


@pytest.mark.cuda
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
def test_cuda_graph_replays_on_new_inputs():
    inputs = step_inputs("cuda", vocab=50257)
    step(*inputs)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # on a side stream, and fails on any host sync
        outputs = step(*inputs)
    for tensor, fresh in zip(inputs, step_inputs("cuda", vocab=50257, seed=1), strict=True):
        tensor.copy_(fresh)
    graph.replay()
    assert_same(outputs, step(*inputs))
