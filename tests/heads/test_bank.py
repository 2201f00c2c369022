import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from torch.overrides import TorchFunctionMode

from steerx.heads.bank import HeadBank
from tests.helpers.heads import random_head, shifted
from tests.helpers.models import VOCAB, WIDTH


def inputs(rows):
    torch.manual_seed(0)
    return torch.randn(rows, VOCAB), torch.randn(rows, WIDTH), torch.randn(VOCAB, WIDTH)


def test_each_row_gets_its_own_head_rule_and_strength():
    heads = [random_head(0), random_head(1, rank=5, top_k=7, mask_non_candidates=True), random_head(2, 0)]
    choices, strengths = torch.tensor([2, 1, 0, -1, 1, 0]), torch.tensor([1.0, -2.0, 0.5, 3.0, 0.0, 4.0])
    scores, states, unembedding = inputs(6)
    result = HeadBank(heads).shift(scores, states, unembedding, choices, strengths)
    for row in (0, 1, 2, 5):
        expected = shifted(heads[choices[row]], scores[row], states[row], unembedding, strengths[row])
        torch.testing.assert_close(result[row], expected, atol=1e-4, rtol=1e-5)
    assert result[3:5].equal(scores[3:5])


def test_more_heads_take_no_more_operations():
    class Counting(TorchFunctionMode):
        count = 0

        def __torch_function__(self, func, types, args=(), kwargs=None):
            self.count += 1
            return func(*args, **(kwargs or {}))

    def operations(count):
        bank = HeadBank([random_head(seed) for seed in range(count)])
        arguments = (*inputs(16), torch.arange(16) % count, torch.ones(16))
        with Counting() as mode:
            bank.shift(*arguments)
        return mode.count

    assert operations(16) == operations(1) > 0


def test_scores_may_be_narrower_than_a_padded_unembedding():
    head, (scores, states, unembedding) = random_head(), inputs(1)
    expected = shifted(head, scores[0, :250], states[0], unembedding, 2.0)
    result = head.shift(scores[:, :250], states, unembedding, 2.0)
    torch.testing.assert_close(result[0], expected, atol=1e-4, rtol=1e-5)


def test_autocast_does_not_round_the_queries():
    head, states = random_head(), inputs(2)[1]
    with torch.autocast("cpu"):
        under = head.queries(states)
    assert under.equal(head.queries(states))


def test_bad_heads_are_refused():
    with pytest.raises(ValueError, match=r"up must have shape \[3, 32\]"):
        replace(random_head(), up=torch.zeros(WIDTH, 3))
    with pytest.raises(ValueError, match="table must be finite"):
        replace(random_head(), table=torch.full((VOCAB,), torch.nan))
    with pytest.raises(ValueError, match="same model"):
        HeadBank([random_head(), random_head(width=8)])


def test_the_formula_needs_no_transformers():
    code = "import sys, steerx.heads.bank; sys.exit('transformers' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
