"""Other ways to steer, in plain PyTorch. They are written from descriptions, not taken from any toolkit."""

import copy

import torch

from steerx.hf.caches import cache_argument
from steerx.hf.structure import text_stack


class CopiedCache:
    """A model's outputs for K candidates of one prompt, on K copies of a cache that is kept up to date."""

    def __init__(self, model, cache=None):
        self.model, self.cache, self.name = model, cache, cache_argument(text_stack(model))

    def __call__(self, input_ids, candidates):
        read = 0 if self.cache is None else self.cache.get_seq_length()
        output = self.model(input_ids[:, read:], use_cache=True, **{self.name: self.cache})
        self.cache = output[self.name]
        copies = copy.copy(self.cache)
        copies.layers = [copy.copy(layer) for layer in copies.layers]
        copies.batch_repeat_interleave(len(candidates))
        return self.model(candidates[:, None], use_cache=True, **{self.name: copies})


class ToolkitSASA:
    """The steerability toolkit's algorithm: one prompt, three forwards a token, the cache copied K times.

    Its two extra forwards skip the LM head here, which can only flatter it.
    """

    def __init__(self, model, probe, cache=None, beta=10.0, top_k=20):
        self.forward = CopiedCache(model.base_model, cache)
        self.block = text_stack(model).blocks[probe.site.block]
        self.weight, self.bias = probe.weight.to(model.device), probe.bias
        self.beta, self.top_k = beta, top_k

    def __call__(self, input_ids, scores):
        candidates, states = scores[0].topk(self.top_k).indices, []
        with self.block.register_forward_hook(lambda module, args, output: states.append(output)):
            self.forward(input_ids, candidates)
        margins = states[-1][:, -1].float() @ self.weight + self.bias
        return scores.index_add(1, candidates, self.beta * margins.softmax(dim=0)[None])


class Guided:
    """Top-k guidance of one prompt by ``value(input_ids, candidates) -> [K]``."""

    def __init__(self, value, beta, top_k):
        self.value, self.beta, self.top_k = value, beta, top_k

    def __call__(self, input_ids, scores):
        best = scores[0].topk(self.top_k)
        shifted = best.values + self.beta * self.value(input_ids, best.indices)
        return torch.full_like(scores, -torch.inf).index_copy_(1, best.indices, shifted[None])


def extended(input_ids, candidates):
    return torch.cat([input_ids.expand(len(candidates), -1), candidates[:, None]], dim=1)


def text_logits(tokenizer, classifier, its_tokenizer, input_ids, candidates):
    """All K texts from scratch, in one padded batch."""
    texts = tokenizer.batch_decode(extended(input_ids, candidates), skip_special_tokens=True)
    inputs = its_tokenizer(texts, padding=True, truncation=True, return_tensors="pt")
    return classifier(**inputs.to(classifier.device)).logits.float()
