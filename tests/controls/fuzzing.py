"""Damaged copies of each kind of file, drawn from a seed, and what a user would do with them."""

import io
import json
import random
import shutil
from pathlib import Path

import numpy as np
import safetensors
import safetensors.torch
import torch

import steerx
from tests.controls.helpers import composed_vector, length, parity, scores_of
from tests.helpers.models import WIDTH, tiny_model, tiny_tokenizer

TESTS = Path(__file__).parents[1]
_VALUES = [
    *(None, True, False, 0, 1, -1, 2, 2**31, 2**63, 10**400, 0.5, 1e39, float("nan"), float("inf")),
    *("", "x", "1", "\0", "\ud800", "margin", "reward", "function", "vector", "probe", "final_norm", "topk"),
    *([], [0], [[]], ["x"], [None], {}, {"x": 1}, {"x": [None]}),
]
_NUMBERS = [0, 1, 9, 255, 2**16, 2**31 - 1, 2**32 - 1, 2**40, 2**63, 2**64 - 1]
_DTYPES = [
    torch.float64,
    torch.bfloat16,
    torch.float8_e4m3fn,
    torch.int64,
    torch.uint8,
    torch.bool,
    torch.complex64,
]


def write_originals(folder):
    """Sound files below ``folder``, as (the path to load, the functions that load and use it)."""
    model, tokenizer = tiny_model("llama"), tiny_tokenizer()

    def control(**again):
        def use(path):
            json.dumps(steerx.controls.describe(path), allow_nan=False)
            scores_of(steerx.load(path, model, tokenizer, allow_transfer=True, **again), model)

        return use

    def use_sae(path):
        sae = steerx.SAE.load(path)
        sae.decode(sae.encode(torch.ones(2, sae.width)))

    probes, vectors = [steerx.Probe.load, control()], [steerx.SteeringVector.load, control()]
    weight = torch.linspace(-1, 1, WIDTH)
    (folder / "toolkit").mkdir()
    safetensors.torch.save_file({"weights.1": weight}, folder / "toolkit" / "probe.safetensors")
    toolkit = {
        "format_version": 1,
        "polarity": "positives_high",
        "pooling": "last",
        "location": "layer_output",
    }
    toolkit |= {"model_type": "llama", "layer_ids": [1], "bias": 0.5, "meta": {"model_ref": "a/b"}}
    (folder / "toolkit" / "probe.json").write_text(json.dumps(toolkit))
    (folder / "a.probe").write_text(json.dumps(dict.fromkeys(("direction", "midpoint"), weight.tolist())))
    torch.save({"wv": weight, "mu_mu": weight}, folder / "a.pt")
    steerx.Probe.load(folder / "toolkit").save(folder / "probe.safetensors")
    for name in ("vector.safetensors", "vector.gguf"):
        composed_vector(model).save(folder / name)
    saved = shutil.copytree(TESTS / "controls" / "version_1", folder / "controls")
    saes = shutil.copytree(TESTS / "sae" / "fixtures", folder / "saes")
    expected = sorted(saes.rglob("expected.safetensors"))
    for path in expected:
        path.unlink()
    return [
        *((folder / name, probes) for name in ("toolkit", "a.probe", "a.pt", "probe.safetensors")),
        *((folder / name, vectors) for name in ("vector.safetensors", "vector.gguf", "vector.gguf")),
        *(
            (saved / f"{name}.safetensors", [control()])
            for name in ("sasa", "sasa_betas", "with_scorer/control")
        ),
        (saved / "rad_function.safetensors", [control(scorer=length)]),
        (saved / "prefix.safetensors", [control(scorer=(model, tokenizer))]),
        (saved / "own_value.safetensors", [control(value=parity)]),
        *((path.parent, [use_sae]) for path in expected[:2] + expected[2::3]),
    ]


def try_damaged(originals, seed):
    """Load one damaged file. True if it was accepted; anything but a plain refusal is raised."""
    rng = random.Random(seed)
    path, uses = rng.choice(originals)
    file = rng.choice(sorted(path.iterdir())) if path.is_dir() else path
    sound = file.read_bytes()
    file.write_bytes(_damaged_bytes(rng, sound) if rng.random() < 0.4 else _damaged_content(rng, file))
    try:
        rng.choice(uses)(path)
    except (ValueError, TypeError, OSError) as error:
        if "allocate" in " ".join(map(str, _causes(error))):
            raise MemoryError("it was refused only after an allocation had failed") from error
        return False
    finally:
        file.write_bytes(sound)
    return True


def _causes(error):
    return [] if error is None else [error, *_causes(error.__cause__)]


def _damaged_bytes(rng, sound):
    content = bytearray(sound)
    for _ in range(rng.randint(1, 3)):
        size = len(content) or 1
        near = rng.randrange(min(size, 256))  # headers are at either end
        at, width = rng.choice([near, size - 1 - near, rng.randrange(size)]), rng.choice([1, 2, 4, 8])
        number = (rng.choice(_NUMBERS) % 256**width).to_bytes(width, "little")
        start, stop, new = rng.choice(
            [(at, at + width, number)] * 3
            + [(at, at + 1, rng.randbytes(1))] * 3
            + [(at, at, number), (at, at + width, b""), (at, size, b"")]
        )
        content[start:stop] = new
    return bytes(content)


def _damaged_content(rng, file):
    """A file that is still well-formed, but holds something else."""
    buffer = io.BytesIO()
    if file.suffix in (".json", ".probe"):
        return json.dumps(_changed(rng, json.loads(file.read_bytes()))).encode()
    if file.suffix == ".pt":
        torch.save(_changed(rng, torch.load(file)), buffer)
    elif file.suffix == ".npz":
        with np.load(file) as arrays:
            arrays = dict(arrays)
        name = rng.choice(sorted(arrays))
        array = arrays[name]
        arrays[name] = rng.choice(
            [array[None], array[:0], array.flat[0], *map(array.astype, ["U", ">f4", "i1", "g"])]
        )
        np.savez_compressed(buffer, **arrays)
    elif file.suffix == ".safetensors":
        with safetensors.safe_open(file, "pt") as opened:
            metadata = opened.metadata()
        tensors = safetensors.torch.load(file.read_bytes())
        if metadata and "steerx" in metadata and (not tensors or rng.random() < 0.75):
            metadata = {"steerx": json.dumps(_changed(rng, json.loads(metadata["steerx"])))}
        else:
            name = rng.choice(sorted(tensors))
            tensor = _changed_tensor(rng, tensors.pop(name)).contiguous()
            tensors[rng.choice([name] * 6 + ["x", "direction.99999999999999999999", "scaling_factor"])] = (
                tensor
            )
        return safetensors.torch.save(tensors, metadata)
    return buffer.getvalue() or _damaged_bytes(rng, file.read_bytes())


def _changed(rng, node):
    """``node`` with one part, at any depth, replaced or removed."""
    if torch.is_tensor(node) and rng.random() < 0.7:
        odd = [node.to_sparse(), node.to("meta"), node[:1].expand(2**33), _changed_tensor(rng, node)]
        return rng.choice(odd)
    if not isinstance(node, dict | list) or not node or rng.random() < 0.15:
        return rng.choice(_VALUES)
    key = rng.choice(list(node) if isinstance(node, dict) else range(len(node)))
    if rng.random() < 0.1:
        del node[key]
    else:
        node[key] = _changed(rng, node[key])
    return node


def _changed_tensor(rng, tensor):
    flat = tensor.flatten()
    shapes = [tensor[None], flat[:0], flat[0], flat[1:], flat.repeat(2), flat[:0].view(0, 2**40)]
    return rng.choice([*shapes, tensor * torch.nan, tensor * 1e38, tensor * 0, *map(tensor.to, _DTYPES)])
