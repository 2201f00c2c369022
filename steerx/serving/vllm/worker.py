"""A vLLM worker that steers its model."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import Tensor
from vllm.platforms import current_platform

if current_platform.is_cpu():  # first, since it replaces parts of vLLM that need a GPU
    from vllm.v1.worker.cpu_worker import CPUWorker as PlatformWorker
else:
    from vllm.v1.worker.gpu_worker import Worker as PlatformWorker

from vllm.utils import torch_utils
from vllm.v1.worker.gpu.model_states.default import DefaultModelState

from steerx.heads.head import Head
from steerx.hooks.steering import Steering
from steerx.serving.vllm import plugin, support
from steerx.serving.vllm.blocks import BlockEdits
from steerx.serving.vllm.controls import Saved, read_again
from steerx.serving.vllm.heads import HeadShift
from steerx.serving.vllm.plan import Plan
from steerx.serving.vllm.slots import TokenSlots


class Worker(PlatformWorker):
    def load_model(self, **options: Any) -> None:
        plugin.check_version()
        plan = Plan.of(self.vllm_config)
        if plan is None or not plugin.is_registered:  # then nothing would check requests or salt the cache
            raise ValueError(
                "steerx's worker needs its settings and its plugin, which VLLM_PLUGINS may exclude"
            )
        if not (current_platform.is_cpu() or current_platform.is_cuda_alike()):
            raise ValueError(f"steerx cannot steer vLLM on {current_platform.device_name}")
        super().load_model(**options)
        controls, state = read_again(plan), self.model_runner.model_state
        support.check_controls(controls.values(), self.model_config, plan.allow_transfer, is_loaded=True)
        if type(state) is not DefaultModelState:
            raise ValueError(
                f"steerx cannot steer a model that vLLM runs with {type(state).__name__}, such as one with "
                "recurrent layers; serve it without vLLM"
            )
        state.__class__ = SteeredState  # the runner has already handed this object to others
        state.steer(plan, controls, self.model_runner)


class SteeredState(DefaultModelState):
    """vLLM tells a model's state of each request, of each step, and of the states that it samples from."""

    edits: BlockEdits | None = None
    heads: HeadShift | None = None

    def steer(self, plan: Plan, controls: Mapping[str, Saved], runner: Any) -> None:
        vectors = {
            name: each.control for name, each in controls.items() if isinstance(each.control, Steering)
        }
        heads = {name: each.control for name, each in controls.items() if isinstance(each.control, Head)}
        self._plan, self._index = plan, {name: at for at, name in enumerate(vectors)}
        if vectors:
            steerings, places, config = list(vectors.values()), plan.places("vector"), self.model_config
            self._slots = TokenSlots(self.max_num_reqs, places, steerings)
            self.edits = BlockEdits(steerings, self.max_num_tokens, places, self.device)
            self.edits.install(
                self.model, config.get_total_num_hidden_layers(), config.using_transformers_backend()
            )
        if heads and runner.is_last_pp_rank:
            self.heads = HeadShift(plan, heads, runner)
            runner.sampler.logits_processors.append(self.heads)
            runner.model_memory_usage += self.heads.memory

    def add_request(self, req_index: int, new_req_data: Any) -> None:
        super().add_request(req_index, new_req_data)
        if self.edits is not None:
            chosen = self._plan.chosen_by(new_req_data.sampling_params, "vector")
            indexed = [(self._index[name], strength) for name, strength in chosen]
            self._slots.set(req_index, indexed, new_req_data.prompt_len, self.max_model_len)

    def prepare_inputs(self, input_batch: Any, req_states: Any) -> Any:
        if self.edits is not None:
            count, padded = input_batch.num_reqs, input_batch.num_tokens_after_padding
            slots, starts = input_batch.idx_mapping_np[:count], input_batch.num_computed_tokens_np[:count]
            rows = self._slots.tokens(slots, starts, input_batch.query_start_loc_np[: count + 1], padded)
            torch_utils.async_tensor_h2d(rows.choices, out=self.edits.choices[:padded])
            torch_utils.async_tensor_h2d(rows.strengths, out=self.edits.strengths[:padded])
        return super().prepare_inputs(input_batch, req_states)

    def compute_sample_logits(self, hidden_states: Tensor) -> Any:
        if self.heads is not None:
            self.heads.states = hidden_states
        return super().compute_sample_logits(hidden_states)
