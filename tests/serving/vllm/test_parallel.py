"""An engine whose core and workers are processes of their own."""

from tests.serving.vllm.helpers import needs_vllm, prompt

needs_vllm()


def test_tensor_parallelism(shelves, quick_start):
    quick_start.setenv("TORCHDYNAMO_DISABLE", "1")  # even an eager vLLM compiles a few helpers, which is slow
    shelf = shelves("qwen3")
    with shelf.engine(tensor_parallel_size=2) as llm:
        shelf.compare_mixed(llm, 3)
        hits = [
            shelf.compare(llm, [(each, prompt(40, 1))], 2)[0].num_cached_tokens
            for each in ("add", "plain", "add")
        ]
        assert hits == [0, 0, 32]
