"""A streamer and a processor for tests of decoding loops."""

import torch

from tests.helpers.models import EOS


class Recorder:
    def __init__(self):
        self.events = []

    def put(self, tokens):
        self.events.append(tokens.tolist())

    def end(self):
        self.events.append("end")


def ends_rows_at(*lengths):
    """A processor with state for each row, which makes row i end at ``lengths[i]`` tokens."""

    def process(input_ids, scores):
        scores = scores.clone()
        scores[:, EOS] = torch.where(torch.tensor(lengths) == input_ids.shape[1] + 1, 1e3, -torch.inf)
        return scores

    return process
