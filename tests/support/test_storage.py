import errno
import os

import pytest
import torch

from steerx._support import storage


def test_round_trip_of_a_strided_tensor(tmp_path):
    tensor = torch.arange(6.0).view(2, 3).T
    storage.save(tmp_path / "file", "thing", 2, {"x": tensor}, {"note": "café"})
    tensors, settings = storage.load(tmp_path / "file", "thing", 3)
    assert torch.equal(tensors["x"], tensor)
    assert settings == {"kind": "thing", "format_version": 2, "note": "café"}


def test_a_failed_write_leaves_the_old_file_and_no_litter(tmp_path, monkeypatch):
    def full_disk(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    (tmp_path / "file").write_bytes(b"old")
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        storage.write_atomically(tmp_path / "file", b"new")
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"file": b"old"}


@pytest.mark.parametrize(
    ("name", "error"), [("absent/file", FileNotFoundError), ("folder", IsADirectoryError)]
)
def test_errors_name_the_path_given(tmp_path, name, error):
    (tmp_path / "folder").mkdir()
    with pytest.raises(error) as caught:
        storage.write_atomically(tmp_path / name, b"new")
    assert caught.value.filename == str(tmp_path / name)
    assert os.listdir(tmp_path) == ["folder"]


def test_links_and_permissions_are_as_for_an_ordinary_write(tmp_path):
    (tmp_path / "ordinary").write_bytes(b"")
    (tmp_path / "link").symlink_to("file")
    storage.write_atomically(tmp_path / "link", b"new")
    assert (tmp_path / "file").read_bytes() == b"new"
    assert (tmp_path / "file").stat().st_mode == (tmp_path / "ordinary").stat().st_mode


def test_a_private_file_stays_private(tmp_path):
    (tmp_path / "file").touch(mode=0o600)
    storage.write_atomically(tmp_path / "file", b"new")
    assert (tmp_path / "file").stat().st_mode & 0o777 == 0o600


def test_a_pipe_is_not_replaced(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(OSError, match="device, pipe or socket"):
        storage.write_atomically(tmp_path / "pipe", b"new")
    assert (tmp_path / "pipe").is_fifo()
