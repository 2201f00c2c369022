"""Tiny classifiers, and their scores by the book."""

import string

import torch
import transformers

from tests.helpers.models import EOS, VOCAB, tiny_model, tiny_tokenizer

LABELS = {0: "NEGATIVE", 1: "POSITIVE"}


def encoder(labels=LABELS, model_type="bert", limit=64, **settings):
    """A classifier with a tokenizer of its own, of the same size as the generator's."""
    characters = string.ascii_lowercase + string.digits + string.punctuation
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *characters, *(f"##{c}" for c in characters)]
    words += [f"word{index}" for index in range(EOS + 1 - len(words))]
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    config = transformers.AutoConfig.for_model(
        model_type, vocab_size=len(words), max_position_embeddings=limit, pad_token_id=0, **sizes, **settings
    )
    config.id2label, config.initializer_range = labels, 0.5
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = transformers.AutoModelForSequenceClassification.from_config(config).eval()
    return model, transformers.BertTokenizer({word: index for index, word in enumerate(words)})


def causal(name="llama", labels=LABELS, chat=False, **settings):
    """A reward model on the generator's vocabulary."""
    config = tiny_model(name, **settings).config
    config.id2label = labels
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(1)
        model = transformers.AutoModelForSequenceClassification.from_config(config).eval()
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = (
        "{% for m in messages %}{{ m.role }}: {{ m.content }}<eos>|{% endfor %}" if chat else None
    )
    assert config.vocab_size <= VOCAB
    return model, tokenizer


@torch.no_grad()
def text_logits(pair, text):
    model, tokenizer = pair
    return model(**tokenizer(text, return_tensors="pt")).logits[0].float()


def guided(value, beta, top_k):
    """The oracle's shift for ``value(ids of text + candidate)``, with the other tokens banned."""

    @torch.no_grad()
    def shift(text, scores):
        steered = torch.full_like(scores, -torch.inf)
        for token in scores.sort(descending=True, stable=True).indices[:top_k]:
            steered[token] = scores[token] + beta * value(torch.cat([text, token[None]]))
        return steered

    return shift
