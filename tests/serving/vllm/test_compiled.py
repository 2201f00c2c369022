import pytest

from tests.serving.vllm.helpers import needs_vllm, prompt

needs_vllm()


@pytest.mark.parametrize("name", ["llama", "qwen3"])
def test_one_compiled_graph_serves_every_steering(shelves, one_process, name):
    from torch._dynamo.utils import counters

    shelf, before = shelves(name), counters["stats"]["unique_graphs"]
    with shelf.engine(enforce_eager=False) as llm:
        started = counters["stats"]["unique_graphs"]
        assert started > before
        shelf.compare_mixed(llm, 3)
        shelf.compare(llm, [("early", prompt(1))], 3)
        assert counters["stats"]["unique_graphs"] == started
