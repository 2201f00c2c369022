import pytest

from steerx import Probe
from tests.helpers.models import tiny_model, tiny_tokenizer
from tests.probe.helpers import NEGATIVES, POSITIVES


@pytest.fixture(scope="module")
def model():
    return tiny_model("gpt2")


@pytest.fixture(scope="module")
def tokenizer():
    return tiny_tokenizer()


@pytest.fixture(scope="module")
def probe(model, tokenizer):
    return Probe.fit(model, tokenizer, POSITIVES, NEGATIVES)
