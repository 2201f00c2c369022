"""A tiny model with saved controls, what transformers writes with them, and engines that serve them."""

from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import steerx
from steerx.hf.identity import identify
from steerx.serving.catalogue import Catalogue
from steerx.serving.vllm import engine_options
from tests.helpers.heads import random_head
from tests.helpers.models import EOS, tiny_model, tiny_tokenizer

WIDTH, DEPTH, BLOCK = 128, 4, 32  # vLLM's CPU attention needs heads of 32, and cache blocks of 32 tokens
ENGINE = {
    "dtype": "float32",
    "max_model_len": 256,
    "max_num_seqs": 8,
    "max_num_batched_tokens": 48,  # so that long prompts are read in chunks
    "block_size": BLOCK,
    "kv_cache_memory_bytes": 2**26,
    "logprobs_mode": "processed_logprobs",
    "enforce_eager": True,
    "compilation_config": {"custom_ops": ["none"]},
    "kernel_config": {"enable_jit_warmup": False},
}
MIXED = ["plain", "add", "response+head", "cap:0.5+last:-1+out", "prompt+early:2", "head:-1+masking+add:0.5"]


def needs_vllm():
    pytest.importorskip("steerx_vllm_shim", reason="scripts/check_vllm.sh runs this")


def prompt(length, seed=0):
    return torch.randint(EOS, (length,), generator=torch.Generator().manual_seed(seed)).tolist()


def model_of(name, seed=0):
    sizes = {"hidden_size": WIDTH, "num_hidden_layers": DEPTH, "initializer_range": 0.1}
    sizes |= {} if name == "gpt2" else {"head_dim": 32, "intermediate_size": 128}
    full = {"layer_types": ["full_attention"] * DEPTH, "sliding_window": 512}
    own = {
        "gemma2": {**full, "attn_logit_softcapping": None},
        "gemma3": full,
        "gpt2": {"activation_function": "relu"},  # the shim has no kernel for its usual one
        "mistral": {"sliding_window": None},
        "granitemoehybrid": {
            "layer_types": ["attention"] * DEPTH,
            "num_local_experts": 0,
            "shared_intermediate_size": 128,
            "position_embedding_type": "rope",
            "mamba_n_heads": 8,
            "residual_multiplier": 0.5,
            "logits_scaling": 2.0,
        },
    }
    return tiny_model(name, seed, **sizes, **own.get(name, {}))


def vector(seed, blocks):
    generator = torch.Generator().manual_seed(seed)
    return steerx.SteeringVector({block: torch.randn(WIDTH, generator=generator) for block in blocks})


class Shelf:
    """A folder with a model and its controls."""

    def __init__(self, folder: Path, name: str):
        self.folder, self.model, self.tokenizer = folder / "plain", model_of(name), tiny_tokenizer()
        self.model.save_pretrained(self.folder)
        self.tokenizer.save_pretrained(self.folder)
        vectors = {
            "add": vector(1, [0, 2]).with_strength(0.8),
            "response": vector(2, [1]).with_options(positions="response"),
            "prompt": vector(3, [0, 3]).with_options(positions="prompt"),
            "last": vector(4, [2]).with_options(positions=[-1, -3]),
            "early": vector(5, [0]).with_options(positions=[0, 2, 41, 42]),
            "cap": vector(6, range(DEPTH)).with_options(mode="cap", threshold=-1.0),
            "out": vector(7, [1, 2]).with_options(mode="project_out"),
        }
        controls = {name: replace(each, identity=identify(self.model)) for name, each in vectors.items()}
        controls["head"] = steerx.ValueHead(self.model, random_head(1, width=WIDTH), 0.5)
        masking = random_head(2, 5, width=WIDTH, top_k=6, mask_non_candidates=True)
        controls["masking"] = steerx.ValueHead(self.model, masking, 0.3)
        self.paths = {name: str(folder / f"{name}.safetensors") for name in controls}
        for name, control in controls.items():
            control.save(self.paths[name])
        loaded = {name: steerx.load(path, self.model) for name, path in self.paths.items()}
        self.catalogue = Catalogue("plain", loaded)

    def expected(self, name, ids, tokens, **sampling):
        """The greedy tokens on transformers, and their log-probabilities."""
        output = steerx.generate(
            self.model,
            torch.tensor([ids]),
            attention_mask=torch.ones(1, len(ids), dtype=torch.long),
            control=self.catalogue.resolve(name),
            max_new_tokens=tokens,
            do_sample=False,
            eos_token_id=None,
            return_dict_in_generate=True,
            output_scores=True,
            **sampling,
        )
        new = output.sequences[0, len(ids) :]
        return new.tolist(), torch.cat(output.scores).log_softmax(dim=1)[range(tokens), new].tolist()

    def options(self, **options):
        return {"model": str(self.folder), "served_model_name": "plain", **ENGINE, **options}

    @contextmanager
    def engine(self, **options):
        import vllm

        llm = vllm.LLM(**self.options(skip_tokenizer_init=True, **options), **engine_options(self.paths))
        try:
            yield llm
        finally:
            llm.llm_engine.engine_core.shutdown()

    def compare(self, llm, requests, tokens=6, salt=None, **sampling):
        """Run ``(name, prompt)`` pairs as one batch, and check each against transformers alone."""
        prompts = [{"prompt_token_ids": ids} | ({"cache_salt": salt} if salt else {}) for _, ids in requests]
        outputs = llm.generate(
            prompts, [greedy(name, tokens, **sampling) for name, _ in requests], use_tqdm=False
        )
        for (name, ids), output in zip(requests, outputs, strict=True):
            new, logprobs = self.expected(name, ids, tokens, **sampling)
            (text,) = output.outputs
            assert list(text.token_ids) == new, name
            found = [step[token].logprob for step, token in zip(text.logprobs, new, strict=True)]
            assert found == pytest.approx(logprobs, abs=2e-4), name
        return outputs

    def compare_mixed(self, llm, tokens=6):
        """One prompt under every name, so that a request which got another's steering would show."""
        outputs = self.compare(llm, [(name, prompt(40)) for name in MIXED], tokens)
        assert len({output.outputs[0].cumulative_logprob for output in outputs}) == len(MIXED)


def greedy(name, tokens, **sampling):
    import vllm

    extra = None if name == "plain" else {"steerx": name}
    return vllm.SamplingParams(
        temperature=0, max_tokens=tokens, ignore_eos=True, logprobs=0, extra_args=extra, **sampling
    )
