"""Random value heads, and their formula by the book."""

import torch

from steerx.heads.head import Head, Rule
from tests.helpers.models import VOCAB, WIDTH


def random_head(seed=0, rank=3, tokens=VOCAB, width=WIDTH, **rule):
    generator = torch.Generator().manual_seed(seed)
    shapes = [(tokens,), (width,), (rank, width), (rank,), (rank, width)]
    return Head(*(0.3 * torch.randn(shape, generator=generator) for shape in shapes), Rule(**rule))


def shifted(head, scores, state, unembedding, beta):
    """One row's steered scores."""
    ids = scores.sort(descending=True, stable=True).indices[: head.rule.top_k]
    ids = ids[scores[ids] > -torch.inf]
    query = head.weight + (head.down @ state + head.offset) @ head.up
    values = head.table[ids] + unembedding[ids] @ query
    result = torch.full_like(scores, -torch.inf) if head.rule.mask_non_candidates else scores.clone()
    result[ids] = scores[ids] + beta * (values - scores[ids].softmax(dim=0) @ values)
    return result


def head_oracle(model, head, beta):
    """A function from one unpadded text and its scores to the steered scores."""

    @torch.no_grad()
    def shift(text, scores):
        state = model.get_decoder()(input_ids=text[None], use_cache=False)[0][0, -1]
        return shifted(head, scores, state, model.get_output_embeddings().weight, beta)

    return shift
