"""Engines whose core and workers are processes of their own."""

import pytest

from tests.serving.vllm.helpers import needs_vllm, prompt

needs_vllm()


@pytest.mark.parametrize(
    ("name", "split"), [("qwen3", "tensor_parallel_size"), ("llama", "pipeline_parallel_size")]
)
def test_a_model_that_is_split_in_two(shelves, quick_start, name, split):
    shelf = shelves(name)
    with shelf.engine(**{split: 2}) as llm:
        shelf.compare_mixed(llm, 3)
        hits = [
            shelf.compare(llm, [(each, prompt(40, 1))], 2)[0].num_cached_tokens
            for each in ("add", "plain", "add")
        ]
        assert hits == [0, 0, 32]
