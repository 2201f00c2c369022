import json
import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

FIXTURES = Path(__file__).parent / "fixtures"
GEMMA_SCOPE = "gemma-scope-9b-it-res/layer_1/width_16k/average_l0_5"
GEMMA_SCOPE_2 = "gemma-scope-2-1b-pt/resid_post/layer_1_width_16k_l0_small"
SPARSIFY = "sparsify/layers.1"


@pytest.fixture
def edited(tmp_path):
    """Copies a fixture to `to`, with entries of its config or tensors replaced, or removed by None."""

    def edit(name, config=None, tensors=None, to=None):
        folder = shutil.copytree(FIXTURES / name, tmp_path / (to or name))
        if config:
            (path,) = folder.glob("*.json")
            path.write_text(json.dumps(updated(json.loads(path.read_text()), config)))
        if tensors:
            (path,) = folder.glob("sae_weights.safetensors")
            save_file(updated(load_file(FIXTURES / name / path.name), tensors), path)
        return folder

    return edit


def updated(entries, changes):
    return {key: value for key, value in (entries | changes).items() if value is not None}
