"""Bad arguments raise an error that names them, through the public functions and through torch.ops."""

import pytest
import torch

from steerx import ops
from tests.ops.cases import INF, NAN, randn

SCORES, STATES, VALUES = randn(2, 50), randn(2, 4, 8), randn(2, 4)
CANDIDATES = ops.Candidates(torch.arange(8).view(2, 4), randn(2, 4), torch.tensor([4, 2], dtype=torch.int32))
VALID = {
    "select_candidates": {"scores": SCORES},
    "candidate_margins": {
        "states": STATES,
        "weight": randn(8),
        "bias": randn(1),
        "counts": CANDIDATES.counts,
    },
    "shift_logits": {"scores": SCORES, "candidates": CANDIDATES, "values": VALUES, "beta": randn(2)},
    "head_shift": {
        "scores": SCORES,
        "queries": randn(2, 8),
        "embeddings": randn(50, 8),
        "tables": randn(3, 50),
        "heads": torch.tensor([2, 0]),
        "strengths": randn(2),
    },
    "normalize_values": {"candidates": CANDIDATES, "values": VALUES},
}


def broken(tensor, leads=False):
    """Wrong stand-ins for a tensor. An op's first argument sets the sizes and the device."""
    yield from [tensor.tolist(), tensor[None, None], tensor.to(torch.uint8), tensor.to(torch.complex64)]
    yield tensor.to_sparse()
    yield from [tensor.double()] if leads else [torch.cat([tensor, tensor], -1), tensor.to("meta")]


def bad_arguments():
    for op, arguments in VALID.items():
        for name, value in arguments.items():
            if torch.is_tensor(value):
                yield from ((op, name, bad) for bad in broken(value, name in ("scores", "states")))
    for field, tensor in CANDIDATES._asdict().items():
        yield from (
            ("shift_logits", "candidates", CANDIDATES._replace(**{field: bad})) for bad in broken(tensor)
        )
    settings = {
        ("select_candidates", "top_k"): [0, -1, 2.0, True, "3", torch.tensor(3)],
        ("select_candidates", "top_p"): [0, -0.1, 1.01, NAN, True, "0.9", 10**400],
        ("select_candidates", "max_candidates"): [0, 1.5],
        ("candidate_margins", "bias"): [NAN, INF, 1e39, 10**400, "1", True],
        ("shift_logits", "beta"): [NAN, -INF, 1e39, None, randn(1), 1j],
        ("shift_logits", "normalize"): ["max", None, 1, ["none"]],
        ("shift_logits", "invert"): ["no", None],
        ("shift_logits", "mask_non_candidates"): [1, None],
        ("shift_logits", "candidates"): [None, CANDIDATES.ids, CANDIDATES[:2]],
        ("head_shift", "embeddings"): [randn(49, 8), randn(50, 8).double()],
        ("head_shift", "tables"): [randn(0, 50), randn(50)],
        ("head_shift", "strengths"): [NAN, None, "1"],
        ("head_shift", "top_k"): [0],
        ("head_shift", "normalize"): ["max"],
        ("head_shift", "mask_non_candidates"): [1],
        ("normalize_values", "normalize"): ["max"],
    }
    yield from ((op, name, bad) for (op, name), values in settings.items() for bad in values)


@pytest.mark.parametrize(
    ("op", "name", "value"), list(bad_arguments()), ids=lambda x: x if type(x) is str else ""
)
def test_public_functions(op, name, value):
    with pytest.raises((TypeError, ValueError), match=name):
        getattr(ops, op)(**{**VALID[op], name: value})


@pytest.mark.parametrize(
    ("op", "arguments", "name"),
    [
        ("select_candidates", (SCORES, 51, 1.0, False), "k"),
        ("select_candidates", (SCORES, -1, 1.0, False), "k"),
        ("select_candidates", (SCORES, 5, NAN, False), "top_p"),
        ("select_candidates", (SCORES[0], 5, 1.0, False), "scores"),
        ("select_candidates", (SCORES.to_sparse(), 5, 1.0, False), "scores"),
        ("select_candidates", (torch.zeros(1, 1).expand(1, 2**31), 5, 1.0, False), "scores"),
        ("candidate_margins", (STATES, randn(9), None, 0.0, None), "weight"),
        ("candidate_margins", (STATES, randn(3, 8), randn(2), 0.0, None), "bias"),
        ("candidate_margins", (STATES, randn(8), None, 0.0, CANDIDATES.counts[:1]), "counts"),
        ("shift_logits", (SCORES, *CANDIDATES, VALUES[:, :3], None, 1.0, "none", False, True), "values"),
        ("shift_logits", (SCORES[:1], *CANDIDATES, VALUES, None, 1.0, "none", False, True), "candidates"),
        ("shift_logits", (SCORES, *CANDIDATES, VALUES, None, 1.0, "max", False, True), "normalize"),
    ],
)
def test_registered_ops(op, arguments, name):
    with pytest.raises((TypeError, ValueError), match=name):
        getattr(torch.ops.steerx, op)(*arguments)


@pytest.mark.parametrize("first_row", [0, 1])
def test_freed_storage(first_row):
    """FSDP and offloading free the storage under a tensor that keeps its shape."""
    scores = SCORES.clone()[first_row:]
    scores.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="storage"):
        ops.select_candidates(scores)
