"""What a control is needs no transformers, so that another engine can run the same objects."""

import subprocess
import sys

import torch

from steerx import SteeringVector
from steerx.hf.identity import ModelIdentity
from tests.vectors.helpers import random_vector

PROGRAM = """
import sys

sys.modules["transformers"] = None  # any import of it now fails

import torch

import steerx
from steerx.controls import Call


class Elsewhere(Call):
    def check(self, *arguments, **options):
        pass


probe, vector, call = steerx.Probe, steerx.SteeringVector.load(sys.argv[1]), Elsewhere(None)
assert steerx.SteeringVector.load(sys.argv[2]).identity.model_type == "llama"
vector.attach(call, torch.tensor(1.0))
(steering,) = call.steerings
(edit,) = steering.edits
unit = edit.tensors[0]
capped = edit.change(5 * unit, steering.strength, *edit.tensors)
print(steering.acts_at([1, 2], 2), round(float(capped @ unit)))
"""


def test_a_vector_loads_attaches_and_computes_without_transformers(tmp_path):
    random_vector().with_options(mode="cap", threshold=2.0, positions=[-1]).save(tmp_path / "vector")
    files = tmp_path / "vector", tmp_path / "vector.gguf"
    SteeringVector({1: torch.ones(4)}, ModelIdentity("llama")).save(files[1])
    run = subprocess.run([sys.executable, "-c", PROGRAM, *files], capture_output=True, text=True)
    assert run.stdout == "True 2\n", run.stderr
