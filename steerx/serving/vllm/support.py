"""What the plugin can steer. Everything else is refused before the engine takes a request."""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from huggingface_hub import try_to_load_from_cache

from steerx._support import storage
from steerx.hf.identity import ModelIdentity, check_identity
from steerx.hf.weights import stored_samples
from steerx.serving.vllm import WORKER
from steerx.serving.vllm.controls import Saved

_WORKERS = WORKER, "vllm.v1.worker.gpu_worker.Worker", "vllm.v1.worker.cpu_worker.CPUWorker"


def check_config(config: Any) -> None:
    """Raise for settings of a ``VllmConfig`` under which tokens would miss the steering, or share it."""
    model, parallel = config.model_config, config.parallel_config
    features = {
        "a model that does not write text token by token": model.runner_type != "generate"
        or model.is_diffusion
        or model.is_encoder_decoder,
        f"the worker {parallel.worker_cls}": parallel.worker_cls not in _WORKERS,
        "speculative decoding": config.speculative_config,
        "LoRA adapters": config.lora_config,
        "KV connectors or KV offloading, which may ignore the cache's salt": config.kv_transfer_config,
        "--kv-sharing-fast-prefill": config.cache_config.kv_sharing_fast_prefill,
        "--monokernel": config.kernel_config.monokernel,
        "micro-batches (--enable-dbo, --ubatch-size)": parallel.use_ubatching,
        "prefill context parallelism": parallel.prefill_context_parallel_size > 1,
        "experts under both tensor and data parallelism": parallel.use_sequence_parallel_moe,
        "--enable-batch-sharded-sampling": parallel.enable_batch_sharded_sampling,
    }
    if found := [feature for feature, is_on in features.items() if is_on]:
        raise ValueError(f"steerx cannot steer vLLM with {', or with '.join(found)}")


def check_controls(controls: Iterable[Saved], model: Any, allow_transfer: bool, is_loaded: bool) -> None:
    """Raise unless the controls were made for the model of this ``ModelConfig``.

    Before it ``is_loaded`` its weights may not be on disk, and its name does not count in their place.
    """
    depth, samples = model.get_total_num_hidden_layers(), {}
    if folder := _folder(model.model, model.revision):
        samples = stored_samples(folder, depth)
    name = model.model if samples or is_loaded else None
    identity = ModelIdentity(model.hf_text_config.model_type, name, depth, samples)
    width, alias = model.get_hidden_size(), model.hf_config.model_type
    for saved in controls:
        needs = saved.made_for, saved.entry["kind"], saved.width, saved.sites
        with storage.reading(saved.entry["path"], "control"):
            check_identity(identity, width, alias, *needs, allow_transfer, "Set allow_transfer")


def _folder(name: str, revision: str | None) -> Path | None:
    if os.path.exists(name):
        return Path(name)
    found = try_to_load_from_cache(name, "config.json", revision=revision)
    return Path(found).parent if isinstance(found, str) else None
