import pytest

from tests.helpers.hub import mock_hub
from tests.helpers.models import tiny_model
from tests.helpers.oracle import random_probe


@pytest.fixture
def llama():
    return tiny_model("llama")


@pytest.fixture
def probe():
    return random_probe()


@pytest.fixture(params=["drop-in", "decode"])
def run(request):
    """``generate`` with scores, by each route."""
    import steerx

    def generate(model, processors, max_new_tokens=6, **kwargs):
        if request.param == "decode":
            kwargs["custom_generate"] = steerx.decode
        options = {"return_dict_in_generate": True, "output_scores": True, "max_new_tokens": max_new_tokens}
        return model.generate(logits_processor=processors, **{**options, **kwargs})

    return generate


@pytest.fixture
def hub(monkeypatch, tmp_path_factory):
    with mock_hub(monkeypatch, tmp_path_factory.mktemp("cache")) as server:
        yield server
