"""What is refused before an engine takes a request."""

import pytest

from steerx.serving.vllm import engine_options, plugin
from tests.serving.vllm.helpers import ENGINE, greedy, model_of, needs_vllm

needs_vllm()
pytestmark = pytest.mark.usefixtures("one_process")


@pytest.fixture
def shelf(shelves):
    return shelves("llama")


def configure(shelf, paths=None, settings=(), **options):
    from vllm import EngineArgs

    steering = {} if paths is None else engine_options(paths, **dict(settings))
    return EngineArgs(**{**steering, **shelf.options(**options)}).create_engine_config()


def test_the_compile_caches_key_follows_the_controls(shelf):
    from vllm.compilation.caching import aot_compile_hash_factors

    add, cap = ({"v": shelf.paths[name]} for name in ("add", "cap"))
    both = {**add, "w": shelf.paths["cap"]}
    cases = [(None,), (add,), (cap,), (both,), (both, {"max_controls": 1}), (add,)]
    keys = [tuple(aot_compile_hash_factors(configure(shelf, *case))) for case in cases]
    assert len(set(keys)) == 5 and keys[1] == keys[-1]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"speculative_config": {"method": "ngram", "num_speculative_tokens": 2}}, "speculative decoding"),
        ({"enable_lora": True}, "LoRA"),
        ({"runner": "pooling"}, "does not write text"),
        ({"worker_cls": "other.Worker"}, "other.Worker"),
    ],
)
def test_features_that_would_miss_the_steering(shelf, options, cause):
    with pytest.raises(ValueError, match=f"steerx cannot steer vLLM with .*{cause}"):
        configure(shelf, shelf.paths, **options)


@pytest.mark.parametrize("name", ["add", "head"])
def test_a_control_that_was_made_for_other_weights(shelf, tmp_path, name):
    model_of("llama", seed=1).save_pretrained(tmp_path / "plain")
    paths, other = {name: shelf.paths[name]}, str(tmp_path / "plain")
    with pytest.raises(ValueError, match=r"their weights differ\. Set allow_transfer"):
        configure(shelf, paths, model=other)
    assert configure(shelf, paths, {"allow_transfer": True}, model=other)


def test_another_version_of_vllm_runs_only_without_steering(shelf, monkeypatch):
    monkeypatch.setattr(plugin, "_installed", lambda: "0.37.0")
    with pytest.raises(ValueError, match=r"vLLM 0\.36\.0 only, not 0\.37\.0"):
        configure(shelf, shelf.paths)
    assert "steerx" not in configure(shelf).parallel_config.worker_cls


def test_a_worker_in_a_process_without_the_plugin(shelf, monkeypatch):
    from vllm.plugins import load_general_plugins

    load_general_plugins()
    monkeypatch.setattr(plugin, "is_registered", False)
    with pytest.raises(ValueError, match="VLLM_PLUGINS"), shelf.engine():
        pass


def test_an_engine_without_controls_refuses_a_request_that_names_one(shelf):
    import vllm

    llm = vllm.LLM(str(shelf.folder), skip_tokenizer_init=True, **ENGINE)
    try:
        with pytest.raises(vllm.exceptions.VLLMValidationError, match="without steerx controls"):
            llm.generate({"prompt_token_ids": [1]}, greedy("add", 1), use_tqdm=False)
        shelf.compare(llm, [("plain", [1, 2])], 2)
    finally:
        llm.llm_engine.engine_core.shutdown()


@pytest.mark.parametrize("host", [None, "0.0.0.0"])
def test_the_middleware_stops_a_server_that_others_could_call_without_a_key(shelf, monkeypatch, host):
    """Nothing is bound: the application is only told to start."""
    import asyncio
    from types import SimpleNamespace

    from steerx.serving.vllm.middleware import ModelNames

    monkeypatch.delenv("VLLM_API_KEY", raising=False)
    arguments = SimpleNamespace(host=host, uds=None, api_key=None)
    app = SimpleNamespace(state=SimpleNamespace(args=arguments, vllm_config=configure(shelf, shelf.paths)))
    inbox, outbox = asyncio.Queue(), asyncio.Queue()
    inbox.put_nowait({"type": "lifespan.startup"})
    asyncio.run(ModelNames(None)({"type": "lifespan", "app": app}, inbox.get, outbox.put))
    answer = outbox.get_nowait()
    assert answer["type"] == "lifespan.startup.failed" and "needs an API key" in answer["message"]
