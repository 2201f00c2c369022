"""One pass over the examples, which gives every block's direction, a probe, and a measure of the effect."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from steerx.evaluation.completion import Completion
from steerx.examples.encoding import Examples
from steerx.examples.reading import Batch
from steerx.hf.identity import identify
from steerx.hf.structure import Site, text_stack
from steerx.probe import Probe
from steerx.probe.fisher import shrunk_discriminant
from steerx.probe.fitting import add_to_folds, check_gap, empty_folds, fitting_pass
from steerx.probe.probe import DEFAULT_SHRINKAGE

_MOST_TESTED = 2000  # texts whose mean states are kept, for the accuracy


@dataclass(frozen=True, eq=False)
class Survey:
    gaps: Tensor  # [blocks, H]: the positives' mean state less the negatives'
    variances: Tensor  # [blocks, H], over both classes
    held_out: dict[str, Any] | None  # how well the effect's measure, fitted on half the texts, sorts the rest
    probe: Probe | None

    @property
    def spreads(self) -> Tensor:
        """``[blocks]``: how far a state is from the mean, in root mean square."""
        return self.variances.sum(dim=1).sqrt()

    def rate(self, texts: Sequence[Completion], states: Tensor) -> Tensor:
        """From mean ``states [N, H]`` at the middle block, on a scale where the classes lie 1 apart."""
        gap, variances = self.gaps[len(self.gaps) // 2], self.variances[len(self.gaps) // 2]
        return states @ (gap / variances) / (gap @ (gap / variances))


def survey(model: Any, tokenizer: Any, examples: Examples, with_probe: bool) -> Survey:
    stack = text_stack(model)
    sites = [Site("block_output", block) for block in range(len(stack.blocks))]
    middle, folds = len(sites) // 2, empty_folds(model) if with_probe else ()

    def summarise(batches: Iterator[Batch]) -> tuple[Any, ...]:
        sums = torch.zeros(2, len(sites), stack.width, dtype=torch.float64, device="cpu")
        squares, counts, texts = torch.zeros_like(sums[0]), sums.new_zeros(2), list[tuple[int, int, Tensor]]()
        for batch in batches:
            for label in range(2):
                for block, states in enumerate(batch.select(label)[1]):  # all at once would double the memory
                    sums[label, block] += states.sum(dim=0, dtype=torch.float32).cpu()
                    squares[block] += states.float().square().sum(dim=0).cpu()
                counts[label] += len(states)
            if folds:
                add_to_folds(folds, batch)
            means = zip(batch.examples, _text_means(batch, middle), strict=True)
            texts += [(text.label, text.fold, mean) for text, mean in means if text.index < _MOST_TESTED // 2]
        return sums, squares, counts, texts, *folds

    reading = fitting_pass(model, tokenizer, examples, sites, every_token=True, distinct=True)
    sums, squares, counts, texts, *moments = reading.total(summarise, examples.group)
    gaps, centres = sums[0] / counts[0] - sums[1] / counts[1], sums.sum(dim=0) / counts.sum()
    check_gap(gaps[middle], centres[middle], sites[middle])
    variances = (squares / counts.sum() - centres.square()).clamp_min(0)
    variances += 1e-3 * variances.mean(dim=1, keepdim=True)  # or a constant feature would take over
    probe = None
    if moments:
        weight, bias, scale = shrunk_discriminant(moments, DEFAULT_SHRINKAGE)
        probe = Probe(weight.cpu(), bias, sites[-1], "center", identify(model), scale, examples.prompt_format)
    return Survey(gaps.float(), variances.float(), _held_out(texts, variances[middle].float()), probe)


def _text_means(batch: Batch, site: int) -> Tensor:
    """``[texts, H]``. NaN for a text that has no state."""
    states, owners = batch.states[site].float().cpu(), batch.owners.cpu()
    sums = states.new_zeros(len(batch.examples), states.shape[1]).index_add_(0, owners, states)
    return sums / owners.bincount(minlength=len(sums))[:, None]


def _held_out(texts: list[tuple[int, int, Tensor]], variances: Tensor) -> dict[str, Any] | None:
    """Each fold sorts the other's texts. Each class counts for half, so that guessing scores 0.5."""
    usable = [(label, fold, mean) for label, fold, mean in texts if mean.isfinite().all()]
    parts = [
        [[m for at, f, m in usable if (at, f) == (label, fold)] for label in range(2)] for fold in range(2)
    ]
    if not all(side for fold in parts for side in fold):
        return None
    right, totals = [0, 0], [0, 0]
    for fitted, tested in (parts, parts[::-1]):
        positive, negative = (torch.stack(side).mean(dim=0) for side in fitted)
        for label, side in enumerate(tested):
            margins = (torch.stack(side) - (positive + negative) / 2) @ ((positive - negative) / variances)
            right[label] += int((margins < 0 if label else margins >= 0).sum())
            totals[label] += len(side)
    return {
        "accuracy": (right[0] / totals[0] + right[1] / totals[1]) / 2,
        "positives": totals[0],
        "positives_right": right[0],
        "negatives": totals[1],
        "negatives_right": right[1],
        "fitted_on": sum(totals) // 2,
    }
