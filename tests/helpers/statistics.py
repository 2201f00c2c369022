from collections import Counter

import torch


def assert_sampled_from(samples, probabilities):
    """Pearson's test of rows ``samples`` against ``{row as a tuple: probability}``, at the 0.1% level."""
    counts = Counter(map(tuple, samples.tolist()))
    assert all(probabilities.get(outcome, 0) > 0 for outcome in counts)
    cells = torch.tensor(
        [(counts[outcome], p * len(samples)) for outcome, p in probabilities.items() if p > 0]
    )
    rare = cells[:, 1] < 5
    if rare.any():
        cells = torch.cat([cells[~rare], cells[rare].sum(dim=0, keepdim=True)])
    assert len(cells) > 2
    chi_square = ((cells[:, 0] - cells[:, 1]) ** 2 / cells[:, 1]).sum()
    assert torch.special.gammaincc(torch.tensor((len(cells) - 1) / 2), chi_square / 2) > 1e-3, cells.tolist()
