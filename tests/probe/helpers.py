"""Texts, and a slow oracle that runs each text alone and keeps every state."""

import random

import torch

from steerx.hf.structure import text_stack

POSITIVES = [
    "a fine day",
    "what joy",
    "lovely, lovely",
    "so good",
    "I like it a lot",
    "bright",
    "all is well",
]
NEGATIVES = ["a grim night", "such pain", "awful", "so very bad", "I hate it", "dull and grey", "no hope"]
PROMPTS = [f"Question {'?' * i}{i}:" for i in range(len(POSITIVES))]


def random_texts(count, alphabet, seed, length=12):
    rng = random.Random(seed)
    return ["".join(rng.choices(alphabet, k=length)) for _ in range(count)]


def last_block_states(model, ids):
    """[T, H] in float64, before the final norm."""
    outputs = []
    hook = text_stack(model).blocks[-1].register_forward_hook(lambda _, __, output: outputs.append(output))
    with hook, torch.no_grad():
        model(input_ids=torch.tensor([ids]), use_cache=False)
    (output,) = outputs
    return (output if torch.is_tensor(output) else output[0])[0].double()


def class_states(model, tokenizer, texts, part=slice(1, None)):
    return torch.cat([last_block_states(model, tokenizer.encode(text))[part] for text in texts])


def pooled_covariance(positive, negative):
    scatter = positive.T.cov() * (len(positive) - 1) + negative.T.cov() * (len(negative) - 1)
    return scatter / (len(positive) + len(negative) - 2)


def shrunk_weight(positive, negative, shrinkage=0.7):
    """Fisher's discriminant of standardised features, at length 0.12 among them."""
    deviation = torch.cat([positive, negative]).std(dim=0)
    positive, negative = positive / deviation, negative / deviation
    covariance = (1 - shrinkage) * pooled_covariance(positive, negative) + shrinkage * torch.eye(
        len(deviation)
    )
    direction = covariance.inverse() @ (positive.mean(dim=0) - negative.mean(dim=0))
    return 0.12 * direction / direction.norm() / deviation


def assert_same_weight(actual, expected, tolerance=1e-3):
    assert (actual.double() - expected.double()).norm() <= tolerance * expected.norm()
