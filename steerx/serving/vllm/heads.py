"""Value heads in vLLM's sampler: after penalties and grammars, before temperature, as on transformers."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import Tensor
from vllm.distributed import tensor_model_parallel_all_gather
from vllm.utils import torch_utils
from vllm.v1.worker.gpu.sample.logits_processor import LogitsProcessor

from steerx.heads.bank import HeadBank
from steerx.heads.head import Head
from steerx.ops.checks import FLOAT_DTYPES
from steerx.serving.edit_table import NONE
from steerx.serving.vllm.plan import Plan
from steerx.serving.vllm.slots import Slots


class HeadShift(LogitsProcessor):
    states: Tensor  # [rows, H], after the final norm: what gave the logits that are being sampled

    def __init__(self, plan: Plan, heads: Mapping[str, Head], runner: Any) -> None:
        self._plan, self._index = plan, {name: at for at, name in enumerate(heads)}
        self._bank = HeadBank(list(heads.values()), runner.device)
        self._slots = Slots(runner.max_num_reqs, plan.places("head"))
        self._unembedding = _unembedding(runner.get_model(), runner.model_config)
        head, found = self._bank.heads[0], list(self._unembedding.shape)
        if found != (needed := [len(head.table), len(head.weight)]):
            raise ValueError(f"the heads need an unembedding of shape {needed}, but the model's is {found}")
        # vLLM's profile of a step runs no head, and gives the cache all memory that it did not see in use.
        copied = self._unembedding.nbytes if runner.parallel_config.tensor_parallel_size > 1 else 0
        self.memory = copied + 2 * runner.max_num_reqs * head.table.nbytes

    def add_request(self, req_idx: int, sampling_params: Any) -> bool:
        chosen = self._plan.chosen_by(sampling_params, "head")
        self._slots.set(req_idx, [(self._index[name], strength) for name, strength in chosen])
        return bool(chosen)

    def apply(self, logits: Tensor, ctx: Any) -> Tensor:
        slots = ctx.idx_mapping_np
        for place in zip(self._slots.choices[slots].T, self._slots.strengths[slots].T, strict=True):
            if (place[0] != NONE).any():
                choices, strengths = (
                    torch_utils.async_tensor_h2d(each.copy(), logits.device) for each in place
                )
                logits = self._bank.shift(logits, self.states, self._unembedding, choices, strengths)
        return logits


def _unembedding(model: Any, config: Any) -> Tensor:
    """``[V, H]``. Under tensor parallelism each rank keeps a whole copy: any token can be a candidate."""
    if not hasattr(model, "lm_head") and hasattr(model, "language_model"):
        model = model.language_model
    layer = model.lm_head if hasattr(model, "lm_head") else getattr(model.model, "embed_tokens", None)
    weight: Any = getattr(layer, "weight", None)
    is_plain = weight is not None and weight.dtype in FLOAT_DTYPES and weight.ndim == 2
    if not is_plain or getattr(model, "pre_head", None) is not None:
        raise ValueError("a value head needs a model whose unembedding is one matrix that is not quantised")
    whole: Tensor = weight.detach()
    if getattr(layer, "tp_size", 1) > 1:
        whole = tensor_model_parallel_all_gather(whole, dim=0)
    return whole[: config.get_vocab_size()]
