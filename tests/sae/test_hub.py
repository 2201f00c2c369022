"""Hub ids, with a folder standing in for the hub."""

from types import SimpleNamespace

import huggingface_hub
import pytest
from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

from steerx import SAE
from tests.sae.conftest import FIXTURES, GEMMA_SCOPE, GEMMA_SCOPE_2, SPARSIFY


@pytest.fixture
def hub(monkeypatch):
    state = SimpleNamespace(root=FIXTURES, missing=EntryNotFoundError, asked=[], downloaded=[], online=0)

    def download(repo, name, revision, local_files_only):
        state.online += not local_files_only
        state.asked.append((repo, revision))
        path = state.root / repo.removeprefix("owner/") / name
        if not path.is_file():
            raise state.missing(name)
        state.downloaded.append(path.name)
        return str(path)

    def list_files(repo, revision):
        root = state.root / repo.removeprefix("owner/")
        return [path.relative_to(root).as_posix() for path in root.rglob("*") if path.is_file()]

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setattr(huggingface_hub, "list_repo_files", list_files)
    monkeypatch.setattr(huggingface_hub, "get_hf_file_metadata", lambda url: None)
    return state


@pytest.mark.parametrize("missing", [EntryNotFoundError, LocalEntryNotFoundError], ids=["online", "cached"])
@pytest.mark.parametrize(
    ("name", "files"),
    [
        ("sae_lens_5/topk", ["cfg.json", "sae_weights.safetensors"]),
        ("sae_lens_6/topk/sae_weights.safetensors", ["cfg.json", "sae_weights.safetensors"]),
        (SPARSIFY, ["cfg.json", "sae.safetensors"]),
        (GEMMA_SCOPE, ["params.npz"]),
        (f"{GEMMA_SCOPE}/params.npz", ["params.npz"]),
        (f"{GEMMA_SCOPE_2}/", ["config.json", "params.safetensors"]),
    ],
)
def test_only_the_needed_files_are_downloaded(hub, name, files, missing):
    hub.missing = missing
    sae = SAE.load(f"owner/{name}", revision="v2")
    assert hub.downloaded == files
    assert set(hub.asked) == {(f"owner/{name.split('/')[0]}", "v2")}
    local = SAE.load(FIXTURES / name)
    assert sae.W_enc.equal(local.W_enc) and repr(sae) == repr(local)


def test_a_repository_of_one_sae(hub):
    hub.root = FIXTURES / "sae_lens_6"
    assert SAE.load("owner/gated").activation == "gated"


def test_a_folder_that_is_named_like_a_pickle(hub, edited, tmp_path):
    hub.root = tmp_path
    edited("sae_lens_5/topk", to="saes/layer_6.pt")
    (tmp_path / "saes" / "layer_7.pt").touch()
    assert SAE.load("owner/saes/layer_6.pt").activation == "topk"
    with pytest.raises(ValueError, match="is a pickle"):
        SAE.load("owner/saes/layer_7.pt")
    assert "layer_7.pt" not in hub.downloaded


def test_a_refusal_comes_before_the_weights(hub, edited, tmp_path):
    hub.root = tmp_path
    edited(SPARSIFY, {"transcode": True})
    edited(GEMMA_SCOPE, to="gemma-scope-2b-pt-att/layer_1/width_16k/l0")
    for name in (SPARSIFY, "gemma-scope-2b-pt-att/layer_1/width_16k/l0"):
        with pytest.raises(ValueError, match="not supported"):
            SAE.load(f"owner/{name}")
    assert hub.downloaded == ["cfg.json"]


@pytest.mark.parametrize(
    ("name", "example"),
    [
        ("sae_lens_5", "sae_lens_5/gated"),
        ("sae_lens_5/mistyped", "sae_lens_5/gated"),
        ("gemma-scope-9b-it-res/layer_1/width_16k/average_l0_6", GEMMA_SCOPE),
    ],
)
def test_a_wrong_folder_gets_examples(hub, name, example):
    with pytest.raises(FileNotFoundError, match=f"such as owner/{example}"):
        SAE.load(f"owner/{name}")


def test_an_unreachable_hub_is_named(hub):
    hub.missing = LocalEntryNotFoundError
    for name in ("absent/layers.1", "gemma-scope-2b-pt-res/layer_1/width_16k/l0"):
        with pytest.raises(FileNotFoundError, match="out of reach"):
            SAE.load(f"owner/{name}")
    assert hub.online == 2  # one try each


@pytest.mark.parametrize(
    "source", ["", "absent", "./runs/absent", "/runs/absent", "~/absent/sae", FIXTURES / "no"]
)
def test_a_mistyped_path_stays_off_the_hub(hub, source):
    with pytest.raises(FileNotFoundError, match="no file or folder"):
        SAE.load(source)
    assert not hub.asked
