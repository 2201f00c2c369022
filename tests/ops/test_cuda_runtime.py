"""What only a real GPU shows: graphs, streams, host syncs, several devices and very large grids."""

import pytest
import torch

from steerx import ops
from tests.ops.cases import randn

pytestmark = pytest.mark.parametrize("device", [pytest.param("cuda", marks=pytest.mark.cuda)], indirect=True)

both_routes = pytest.mark.parametrize("k", [20, 300])


def make_inputs(k, seed=0, batch=3, vocab=50_257):
    return [randn(batch, vocab, seed=seed), randn(batch, k, 40, seed=seed + 1), randn(40, seed=seed + 2)]


def step(scores, states, weight):
    candidates = ops.select_candidates(scores, top_k=states.shape[1])
    values = ops.candidate_margins(states, weight, counts=candidates.counts)
    headed = ops.head_shift(
        scores, states[:, 0], scores[0, :, None] * weight / 8, scores[:1], top_k=states.shape[1]
    )
    return (
        *candidates,
        values,
        headed,
        ops.shift_logits(scores, candidates, values, beta=3.0, normalize="softmax"),
    )


def moved(tensors, device):
    return [tensor.to(device) for tensor in tensors]


def assert_matches_cpu(outputs, inputs):
    torch.testing.assert_close(moved(outputs, "cpu"), step(*inputs), rtol=1e-4, atol=1e-4)


@both_routes
def test_a_graph_replays_on_new_inputs(device, k):
    buffers = moved(make_inputs(k), device)
    step(*buffers)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outputs = step(*buffers)
    for seed in (10, 20):
        inputs = make_inputs(k, seed)
        for buffer, fresh in zip(buffers, inputs, strict=True):
            buffer.copy_(fresh)
        graph.replay()
        assert_matches_cpu(outputs, inputs)


@both_routes
def test_kernels_queue_on_the_current_stream(device, k):
    inputs = make_inputs(k)
    ready = moved(inputs, device)
    late = [torch.zeros_like(tensor) for tensor in ready]
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        step(*ready)  # The first load of a kernel, and a stream's first allocation, may wait for the GPU.
        torch.cuda._sleep(200_000_000)  # A kernel on any other stream would read the zeros.
        for buffer, tensor in zip(late, ready, strict=True):
            buffer.copy_(tensor)
        outputs = step(*late)
        assert not torch.cuda.current_stream().query(), "an op waited for the GPU"
    torch.cuda.synchronize()
    assert_matches_cpu(outputs, inputs)


@both_routes
def test_every_run_gives_the_same_bits(device, k):
    scores, *rest = moved(make_inputs(k, batch=64), device)

    def run():
        return *step(scores, *rest), *ops.select_candidates(scores, top_p=0.02, max_candidates=k)

    first = run()
    for _ in range(50):
        assert all(map(torch.equal, run(), first))


@pytest.mark.parametrize("k", [2, 257])
def test_more_than_65535_rows(device, k):
    inputs = make_inputs(k, batch=7, vocab=260)
    rows = torch.arange(70_000, device=device) % 7
    scores, states, weight = moved(inputs, device)
    outputs = step(scores[rows], states[rows], weight)
    assert_matches_cpu([output[:7] for output in outputs], inputs)
    assert all(torch.equal(output, output[rows]) for output in outputs)


def test_a_gpu_that_is_not_the_current_one(device):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    inputs = make_inputs(20)
    assert_matches_cpu(step(*moved(inputs, "cuda:1")), inputs)
    assert torch.cuda.current_device() == device.index
