import pytest
import torch

import steerx
from steerx.hf.structure import Site
from tests.helpers.models import WIDTH, tiny_model, tiny_tokenizer

PROMPTS = ["ab", "a longer prompt", "zebra", "Q: why?", "one two", "x"]


@pytest.fixture(scope="module")
def model():
    return tiny_model("gpt2")


@pytest.fixture(scope="module")
def tokenizer():
    return tiny_tokenizer()


def share_of_letters(texts):
    return [sum(map(str.isalpha, text)) / max(len(text), 1) for text in texts]


def ends_in_letter(texts):
    return [0.9 if text[-1:].isascii() and text[-1:].isalpha() else 0.1 for text in texts]


def make_control(kind, model, tokenizer):
    direction = torch.randn(WIDTH, generator=torch.Generator().manual_seed(0))
    if kind == "vector":
        return steerx.SteeringVector({0: direction / direction.norm()})
    if kind == "fudge":
        return steerx.FUDGE(model, tokenizer, ends_in_letter, returns="probability", top_k=8)
    normalize = {"sasa": "center", "softmax": "softmax"}[kind]
    return steerx.SASA(model, steerx.Probe(direction / 30, 0.0, Site("block_output", 1), normalize), top_k=8)


@torch.no_grad()
def oracle(model, control, text, plain_prompt=None):
    """Each token's KL and plain surprisal, from whole distributions and with no cache or batch."""
    kls, surprisals = [], []
    for at, token in enumerate(text.ids):
        ids = torch.tensor([[*text.prompt_ids, *text.ids[:at]]])
        plain = model(torch.tensor([[*(plain_prompt or text.prompt_ids), *text.ids[:at]]])).logits[:, -1]
        surprisals.append(-float(plain.log_softmax(dim=-1)[0, token]))
        if isinstance(control, steerx.SteeringVector):
            with control.apply(model):
                steered = model(ids).logits[:, -1]
        elif control is None:
            steered = model(ids).logits[:, -1]
        else:
            steered = control.steer(ids, plain, torch.ones_like(ids))
            plain = plain.masked_fill(steered == -torch.inf, -torch.inf)
        pair = (torch.distributions.Categorical(logits=each[0].double()) for each in (steered, plain))
        kls.append(float(torch.distributions.kl_divergence(*pair)))
    return kls, surprisals
