import pytest
import torch
import transformers

from steerx.candidates.faults import Faults
from steerx.decoding.sampling import apply, race, sample
from tests.helpers.statistics import assert_sampled_from

VOCAB = 1200
ROWS = {
    "peaked": -torch.arange(VOCAB) / 2,
    "flat": -torch.arange(VOCAB) / 1000,
    "a few ties at the cut": -(torch.arange(VOCAB) // 3) / 2,
    "more ties than are selected": -(torch.arange(VOCAB) // 100).float(),
}
WARPERS = {
    "none": [],
    "top-k": [transformers.TemperatureLogitsWarper(2.0), transformers.TopKLogitsWarper(5)],
    "top-k and typical": [transformers.TopKLogitsWarper(50), transformers.TypicalLogitsWarper(0.9)],
    "top-p": [transformers.TopPLogitsWarper(0.95)],
}


@pytest.mark.parametrize("row", ROWS)
@pytest.mark.parametrize("warpers", WARPERS)
def test_samples_follow_the_warped_softmax(row, warpers):
    torch.manual_seed(0)
    scores = ROWS[row][torch.randperm(VOCAB)][None]
    if warpers == "top-p":  # which of equal tokens a nucleus keeps is arbitrary
        scores = scores + torch.rand(VOCAB) / 100
    expected = apply(WARPERS[warpers], None, scores)[0].softmax(dim=0)
    tokens = sample(WARPERS[warpers], None, scores.expand(8000, -1), Faults())
    assert_sampled_from(tokens[:, None], {(token,): p for token, p in enumerate(expected.tolist())})


def test_the_race_that_accelerators_use():
    torch.manual_seed(0)
    probabilities = [0.5, 0.0, 0.3, 0.15, 0.05]
    tokens = race(torch.tensor(probabilities), torch.empty(8000, len(probabilities)).exponential_())
    assert_sampled_from(tokens[:, None], {(token,): p for token, p in enumerate(probabilities)})


@pytest.mark.parametrize("row", [[0, torch.nan], [0, torch.inf], [-torch.inf, -torch.inf]])
def test_rows_that_have_no_distribution(row):
    with pytest.raises(ValueError, match=r"NaN|inf"):
        sample([], None, torch.tensor([row]), Faults())
