import huggingface_hub.constants
import pytest

from tests.controls.helpers import save_pair
from tests.helpers.models import tiny_model, tiny_tokenizer
from tests.helpers.scorers import encoder


@pytest.fixture(scope="package")
def model():
    return tiny_model("llama")


@pytest.fixture(scope="package")
def tokenizer():
    return tiny_tokenizer()


@pytest.fixture(scope="package")
def classifier(tmp_path_factory):
    """A folder, which tests must leave as it is."""
    return save_pair(encoder(), tmp_path_factory.mktemp("classifier"))


@pytest.fixture
def offline(monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
