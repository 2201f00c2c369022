import random

import torch
from transformers import DynamicCache

from steerx.candidates.cache import ForkableCache
from steerx.serving.caches import compacted, joined


def cache_of(keys):
    cache = DynamicCache()
    cache.update(keys[None], -keys[None], 0)
    return ForkableCache(cache)


def test_rows_keep_their_keys_while_others_come_and_go_and_are_seldom_copied():
    rng, rows = random.Random(0), [torch.randn(2, 9, 4)]
    cache, copies = cache_of(rows[0]), 0
    for _ in range(200):
        kept = compacted(sorted(rng.sample(range(len(rows)), max(1, len(rows) - rng.randint(0, 2)))))
        new = [torch.randn(2, rng.randint(1, 12), 4) for _ in range(rng.randint(0, 8 - len(kept)) // 2)]
        rows, before = [*(rows[at] for at in kept), *new], cache.cache.layers[0].keys.untyped_storage()
        width = max(row.shape[1] for row in rows)
        cache = joined([cache, *map(cache_of, new)], [kept, *[[0]] * len(new)], width)
        layer, step = cache.cache.layers[0], torch.randn(len(rows), 2, 1, 4)
        copies += layer.keys.untyped_storage().data_ptr() != before.data_ptr()
        expected = torch.stack(
            [torch.nn.functional.pad(row, (0, 0, width - row.shape[1], 0)) for row in rows]
        )
        assert layer.keys.equal(expected) and layer.values.equal(-expected)
        layer.keys = cache.stores[0][0].append(layer.keys, step, None)
        layer.values = cache.stores[0][1].append(layer.values, -step, None)
        rows = [torch.cat(pair, dim=1) for pair in zip(rows, step, strict=True)]
    assert copies < 50
