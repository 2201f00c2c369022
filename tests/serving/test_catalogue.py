import subprocess
import sys

import pytest
import torch

import steerx
from steerx.serving.catalogue import Catalogue, base_name, named_sources
from steerx.serving.errors import RequestError
from steerx.serving.limits import Limits


@pytest.fixture
def catalogue():
    vector = steerx.SteeringVector({0: torch.ones(4)})
    controls = {"french": vector.with_strength(2.0), "happy": vector.with_strength(10.0), "a.b-c": vector}
    return Catalogue("org/base+v:2", controls, Limits(stack=2))


@pytest.mark.parametrize(
    ("model", "strengths"),
    [
        ("org/base+v:2", []),
        ("french", [2.0]),
        ("french:0.5", [1.0]),
        ("french:.5", [1.0]),
        ("french+happy:-1", [2.0, -10.0]),
        ("happy:4+french:-4.0", [40.0, -8.0]),
        ("french:0+a.b-c:3", [3.0]),
    ],
)
def test_a_name_chooses_multiples_of_the_saved_strengths(catalogue, model, strengths):
    assert [control.strength for control in catalogue.resolve(model)] == strengths
    assert catalogue.controls["french"].strength == 2.0


@pytest.mark.parametrize(
    ("model", "status", "cause"),
    [
        *((name, 404, "no model or control") for name in ("", "gpt2", "./french", "french+", " french")),
        *(
            (f"french:{number}", 400, "from -4 to 4")
            for number in ("", "x", "nan", "inf", "4.01", "-5", "1e0", "1:1", "1_0", "\u0661", "9" * 400)
        ),
        ("french+french", 400, "twice"),
        ("french+happy+a.b-c", 400, "at most 2"),
    ],
)
def test_any_other_name_is_refused(catalogue, model, status, cause):
    with pytest.raises(RequestError, match=cause) as refusal:
        catalogue.resolve(model)
    assert (refusal.value.status, refusal.value.param) == (status, "model")
    assert len(str(refusal.value)) < 200


def test_controls_are_named_by_argument_or_after_their_path(tmp_path):
    (tmp_path / "sad.safetensors").touch()
    (tmp_path / "v1.2").mkdir()
    file, folder = str(tmp_path / "sad.safetensors"), str(tmp_path / "v1.2")
    found = named_sources([file, folder, "fr=some/where=x", "owner/pirate"])
    assert found == {"sad": file, "v1.2": folder, "fr": "some/where=x", "pirate": "owner/pirate"}
    assert (base_name(folder), base_name("owner/model")) == ("v1.2", "owner/model")


@pytest.mark.parametrize(
    ("arguments", "cause"), [(["a=x", "a=y"], "two controls"), (["a+b=x"], "letters"), (["a="], "no path")]
)
def test_names_that_no_request_could_use_are_refused(arguments, cause):
    with pytest.raises(ValueError, match=cause):
        named_sources(arguments)


def test_a_control_cannot_hide_the_plain_model(catalogue):
    with pytest.raises(ValueError, match="model's name"):
        Catalogue("french", catalogue.controls)


def test_the_allowance_fits_the_limits_and_the_model():
    limits = Limits(prompt_tokens=50, new_tokens=20)
    cases = [(10, None, None), (50, None, 55), (10, 5, 15)]
    assert [limits.allowance(*case) for case in cases] == [20, 5, 5]
    for case in [(51, 1, None), (10, 21, None), (10, 6, 15), (15, None, 15)]:
        with pytest.raises(RequestError):
            limits.allowance(*case)


def test_the_shared_parts_need_no_engine_and_no_web_framework():
    program = (
        "import sys; from steerx.serving import catalogue, edit_table, errors, limits, names;"
        "print(sorted({'transformers', 'fastapi'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "[]"
