"""The first cases of scripts/fuzz.py, and what longer runs have found."""

import shutil
import struct

import pytest
import torch

import steerx
from tests.controls.fuzzing import try_damaged, write_originals
from tests.sae.conftest import FIXTURES, GEMMA_SCOPE


@pytest.mark.filterwarnings("ignore")
def test_damaged_files_are_read_or_plainly_refused(tmp_path, offline):
    originals = write_originals(tmp_path)
    for path, uses in originals:
        for use in uses:
            use(path)
    assert {try_damaged(originals, seed) for seed in range(400)} == {True, False}


def test_a_gguf_array_longer_than_its_file(tmp_path):
    array_of_bytes = struct.pack("<Q1sIIQ", 1, b"a", 9, 0, 10**5)
    (tmp_path / "v.gguf").write_bytes(b"GGUF" + struct.pack("<IQQ", 3, 0, 1) + array_of_bytes)
    with pytest.raises(ValueError, match="ends too soon"):
        steerx.SteeringVector.load(tmp_path / "v.gguf")


def test_a_small_file_that_holds_a_vast_view(tmp_path):
    torch.save(dict.fromkeys(("wv", "mu_mu"), torch.ones(1).expand(2**24)), tmp_path / "a.pt")
    with pytest.raises(ValueError, match="more than any model is wide"):
        steerx.Probe.load(tmp_path / "a.pt")


def test_an_archive_of_an_unknown_zip_version(tmp_path):
    file = shutil.copytree(FIXTURES / GEMMA_SCOPE, tmp_path / GEMMA_SCOPE) / "params.npz"
    content = bytearray(file.read_bytes())
    content[content.rindex(b"PK\1\2") + 6] = 225
    file.write_bytes(content)
    with pytest.raises(ValueError, match="truncated or damaged"):
        steerx.SAE.load(file)
