"""Offline engines against transformers."""

from collections import Counter

import pytest
from torch.utils._python_dispatch import TorchDispatchMode

from tests.serving.vllm.helpers import BLOCK, greedy, needs_vllm, prompt

needs_vllm()
pytestmark = pytest.mark.usefixtures("one_process")


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.counts[str(function)] += 1
        return function(*args, **kwargs or {})


def scheduler_of(llm):
    return llm.llm_engine.engine_core.engine_core.scheduler


@pytest.fixture(scope="class", params=["llama", "qwen3"])
def served(request, shelves):
    """Llama runs on transformers' own blocks, and Qwen3 on vLLM's, which give the stream in two parts."""
    shelf = shelves(request.param)
    with shelf.engine(num_gpu_blocks_override=13) as llm:
        assert llm.model_config.using_transformers_backend() == (request.param == "llama")
        yield shelf, llm


class TestBothKindsOfBlock:
    @pytest.fixture(autouse=True)
    def empty_cache(self, served):
        assert served[1].reset_prefix_cache()

    def test_a_mixed_batch(self, served):
        shelf, llm = served
        shelf.compare_mixed(llm)

    def test_prompts_that_are_read_in_chunks(self, served):
        shelf, llm = served
        names = "last+early", "response+prompt:-1", "plain", "add+masking"
        shelf.compare(
            llm, [(name, prompt(size)) for name, size in zip(names, (97, 49, 1, 110), strict=True)], 3
        )

    def test_requests_that_are_preempted_and_resume(self, served, monkeypatch):
        shelf, llm = served
        scheduler, preempted = scheduler_of(llm), []
        preempt = scheduler._preempt_request

        def watched(request, *args, **kwargs):
            preempted.append(request.num_output_tokens)
            preempt(request, *args, **kwargs)

        monkeypatch.setattr(scheduler, "_preempt_request", watched)
        names = "plain", "add", "cap+head", "prompt+last", "response+masking", "response:-1+last+prompt"
        shelf.compare(llm, [(name, prompt(54, seed)) for seed, name in enumerate(names)], 18)
        assert any(preempted), "no request was preempted after it had written"

    @pytest.mark.parametrize(
        "names", [("add", "plain"), ("plain", "add"), ("add", "add:0.5"), ("out+add", "add+out")]
    )
    def test_the_cache_is_not_shared_between_steerings(self, served, names):
        shelf, llm = served
        for name in names:
            assert shelf.compare(llm, [(name, prompt(70))], 2)[0].num_cached_tokens == 0

    @pytest.mark.parametrize(
        "names", [("add", "add:1.0+head"), ("response", "response"), ("plain", "head+add:0")]
    )
    def test_equal_steering_hits_the_cache(self, served, names):
        shelf, llm = served
        hits = [shelf.compare(llm, [(name, prompt(70))], 2)[0].num_cached_tokens for name in names]
        assert hits == [0, 2 * BLOCK]

    @pytest.mark.parametrize("then", ["plain", "response"])
    def test_a_steered_reply_is_read_afresh_in_the_next_turn(self, served, then):
        shelf, llm = served
        (first,) = shelf.compare(llm, [("response", prompt(BLOCK - 2))], 4)
        turn = [*first.prompt_token_ids, *first.outputs[0].token_ids, 5]
        assert shelf.compare(llm, [(then, turn)], 2)[0].num_cached_tokens == 0

    def test_a_clients_own_salt_still_counts(self, served):
        shelf, llm = served
        hits = [shelf.compare(llm, [("add", prompt(40))], 1, salt)[0].num_cached_tokens for salt in "aba"]
        assert hits == [0, 0, BLOCK]

    def test_a_head_acts_after_penalties(self, served):
        shelf, llm = served
        shelf.compare(llm, [("masking", prompt(90)), ("head", prompt(60))], 4, repetition_penalty=1.8)

    def test_a_bad_request_is_refused_and_the_engine_goes_on(self, served):
        from vllm.exceptions import VLLMValidationError

        shelf, llm = served
        for name in (
            "none",
            "add:much",
            "add:9",
            "cap:2",
            "out:-1",
            "add+add",
            "",
            3,
            None,
            ["add"],
            {"add": 1},
        ):
            with pytest.raises(VLLMValidationError):
                llm.generate({"prompt_token_ids": [1]}, greedy(name, 1), use_tqdm=False)
        shelf.compare(llm, [("add", prompt(3))], 2)

    def test_more_controls_in_a_batch_take_no_more_operations(self, served):
        _, llm = served
        edits = llm.collective_rpc(lambda worker: worker.model_runner.model_state.edits)[0]
        buffers = edits.choices.data_ptr(), edits.strengths.data_ptr()

        def operations(names):
            with Operations() as seen:
                llm.generate(
                    [{"prompt_token_ids": [1, 2]}] * 6, [greedy(name, 2) for name in names], use_tqdm=False
                )
            return seen.counts

        operations(["add+head"] * 6)  # what is done only once
        same = operations(["add+head"] * 6)
        different = operations(["add+head", "cap+masking", "out:0.3", "add:2+cap+out", "plain", "head:-1"])
        assert different.total() <= same.total() and same["aten.addcmul.default"] > 0
        assert (edits.choices.data_ptr(), edits.strengths.data_ptr()) == buffers


@pytest.mark.parametrize("name", ["gemma2", "gemma3", "gpt2", "granite", "granitemoehybrid", "mistral"])
def test_vllms_other_blocks(shelves, name):
    with shelves(name).engine() as llm:
        assert not llm.model_config.using_transformers_backend()
        shelves(name).compare_mixed(llm, 2)


def test_blocks_that_are_not_known_are_refused_with_a_way_that_works(shelves):
    shelf = shelves("cohere")
    with pytest.raises(ValueError, match="--model-impl transformers"), shelf.engine():
        pass
    with shelf.engine(model_impl="transformers") as llm:
        shelf.compare_mixed(llm, 2)
