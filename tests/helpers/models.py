"""Tiny random models of many architectures, and a tokenizer for them. Nothing is downloaded."""

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

EOS = 256  # also BOS and padding; ids below it are bytes
VOCAB = 264  # wider than the tokenizer, as in many real models
WIDTH = 32
DEPTH = 2
WINDOW = 4

_COMMON = {
    "vocab_size": VOCAB,
    "hidden_size": WIDTH,
    "num_hidden_layers": DEPTH,
    "num_attention_heads": 4,
    "bos_token_id": EOS,
    "eos_token_id": EOS,
    "pad_token_id": EOS,
    "initializer_range": 0.2,  # the usual 0.02 leaves attention uniform, which hides wrong positions
}
_GROUPED = {"num_key_value_heads": 2, "intermediate_size": 48, "head_dim": 8, "max_position_embeddings": 512}
_MIXED = dict(_GROUPED, sliding_window=WINDOW, layer_types=["sliding_attention", "full_attention"])
_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}

# name: (model type, settings)
ARCHITECTURES = {
    "gpt2": ("gpt2", {"n_positions": 512}),
    "gpt2_eager": ("gpt2", {"n_positions": 512, "attn_implementation": "eager"}),
    "llama": ("llama", _GROUPED),
    "qwen2": ("qwen2", _GROUPED),
    "qwen3": ("qwen3", _GROUPED),
    "mistral": ("mistral", dict(_GROUPED, sliding_window=WINDOW)),
    "gemma2": ("gemma2", dict(_MIXED, final_logit_softcapping=3.0)),
    "gemma2_eager": ("gemma2", dict(_MIXED, attn_logit_softcapping=0.3, attn_implementation="eager")),
    "gemma3": ("gemma3_text", _MIXED),
    "granite": ("granite", dict(_GROUPED, logits_scaling=2.0, residual_multiplier=0.5)),
    "phi3": ("phi3", _GROUPED),
    "gpt_neox": ("gpt_neox", {"intermediate_size": 48}),
    "mixtral": ("mixtral", dict(_GROUPED, **_EXPERTS)),
    "bloom": ("bloom", {}),
    "mamba": ("mamba", {"state_size": 4}),
    "jamba": (
        "jamba",
        dict(_GROUPED, attn_layer_period=2, attn_layer_offset=1, num_experts=2, mamba_d_state=4),
    ),
}
NAMES = [*ARCHITECTURES, "gemma3_multimodal", "peft"]


def tiny_model(name, seed=0, **settings):
    """A fresh model in eval mode; the same name and seed give the same weights."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        return _build(name, settings).eval()


def longrope(limit):
    """Settings under which a text longer than ``limit`` is read with other rotary frequencies."""
    switch = {"original_max_position_embeddings": limit}
    factors = {"short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
    return {"rope_parameters": {"rope_type": "longrope", "rope_theta": 1e4, **switch, **factors}, **switch}


def _build(name, settings):
    if name == "peft":
        import peft

        lora = peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", init_lora_weights=False)
        return peft.get_peft_model(_build("llama", settings), lora)
    if name == "gemma3_multimodal":
        # The vision tower has the text stack's depth and width, so that only its role tells it apart.
        vision = {
            "hidden_size": WIDTH,
            "num_hidden_layers": DEPTH,
            "num_attention_heads": 4,
            "intermediate_size": 48,
        }
        config = transformers.Gemma3Config(
            text_config={**_COMMON, **_MIXED, **settings},
            vision_config=dict(vision, image_size=8, patch_size=4),
            mm_tokens_per_image=4,
            image_token_index=VOCAB + 1,
            boi_token_index=VOCAB - 2,
            eoi_token_index=VOCAB - 1,
        )
        return transformers.Gemma3ForConditionalGeneration(config)
    model_type, own = ARCHITECTURES.get(name, (name, _GROUPED))
    return AutoModelForCausalLM.from_config(
        AutoConfig.for_model(model_type, **{**_COMMON, **own, **settings})
    )


def tiny_tokenizer(padding_side="left"):
    """One token a byte, with a chat template."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({char: index for index, char in enumerate(alphabet)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(
        tokenizer_object=core,
        bos_token="<eos>",
        eos_token="<eos>",
        pad_token="<eos>",
        padding_side=padding_side,
        chat_template=(
            "{% for m in messages %}[{{ m.role }}]{{ m.content }}<eos>{% endfor %}"
            "{% if add_generation_prompt %}[assistant]{% endif %}"
        ),
    )
