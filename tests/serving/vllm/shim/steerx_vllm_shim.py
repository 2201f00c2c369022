"""The kernels that vLLM's CPU platform calls and its CUDA wheel lacks, in plain PyTorch."""

import torch


def register():
    kernels = torch.ops._C
    kernels.init_cpu_memory_env = kernels.get_scheduler_metadata = lambda *arguments: None
    kernels.cpu_attn_reshape_and_cache = store
    kernels.cpu_attention_with_kv_cache = attend
    kernels.cpu_topk_topp_exact = truncate


def store(key, value, key_cache, value_cache, slots, *rest):
    """The caches are [blocks, KV heads, block size, head size]. Padding has a negative slot."""
    real, size = (slots >= 0).nonzero()[:, 0], key_cache.shape[2]
    blocks, offsets = slots[real] // size, slots[real] % size
    key_cache[blocks, :, offsets], value_cache[blocks, :, offsets] = key[real], value[real]


def attend(
    query, keys, values, output, bounds, lengths, scale, causal, alibi, window, tables, cap, _, sinks, *rest
):
    if not causal or alibi is not None or cap or sinks is not None or 0 < window < lengths.max():
        raise NotImplementedError("the shim has only plain causal attention")
    for start, end, length, table in zip(
        bounds.tolist(), bounds[1:].tolist(), lengths.tolist(), tables, strict=False
    ):
        blocks = table[: -(-length // keys.shape[2])].long()
        key, value = (cache[blocks].transpose(0, 1).flatten(1, 2)[:, :length] for cache in (keys, values))
        visible = torch.ones(end - start, length, dtype=torch.bool).tril(length - (end - start))
        output[start:end] = torch.nn.functional.scaled_dot_product_attention(
            query[start:end].transpose(0, 1), key, value, visible, scale=scale, enable_gqa=True
        ).transpose(0, 1)


def truncate(logits, k, p):
    from vllm.v1.sample.ops.topk_topp_sampler import apply_top_k_top_p_pytorch

    logits.copy_(apply_top_k_top_p_pytorch(logits, k, p))
