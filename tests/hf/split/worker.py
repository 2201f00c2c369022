"""One of the two processes of test_ranks.py: ``python -m tests.hf.split.worker FOLDER RANK``."""

import pickle
import sys
import threading
from datetime import timedelta
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM
from transformers.distributed import DistributedConfig

import steerx
from tests.helpers.models import tiny_model
from tests.helpers.oracle import Forwards, random_probe
from tests.helpers.uses import TEXTS, TOKENIZER, USES
from tests.probe.helpers import NEGATIVES, POSITIVES, PROMPTS
from tests.saelogits import planted

PARALLEL = ["llama", "gemma2"]  # the second ties its embeddings, and has a sliding window


def probe(group, positives=("", *POSITIVES), negatives=NEGATIVES[:5], model=None, **options):
    options = {"batch_size": 2, "group": group, **options}
    found = steerx.Probe.fit(model or tiny_model("gpt2"), TOKENIZER, positives, iter(negatives), **options)
    return found.weight, found.bias, found.log_odds_scale


def evaluation(group):
    found = random_probe().evaluate(tiny_model("gpt2"), *TEXTS, batch_size=3, group=group)
    return found.positive_scores, found.negative_scores, found.f1


def vector(group, batch_size):
    options = {"prompts": PROMPTS, "batch_size": batch_size, "group": group}
    return steerx.SteeringVector.fit(tiny_model("gpt2"), *TEXTS, "all", **options).directions


def sae_logits(group, judge=planted.keep_all):
    classes = planted.POSITIVES, planted.NEGATIVES
    found = steerx.sae_logits(*planted.planted(), *classes, "abc", judge=judge, batch_size=4, group=group)
    return found.directions, [(row.latent, row.weight) for row in found.composition]


SHARED = {
    "probe": probe,
    "probe, one rank idle": partial(probe, batch_size=64),
    "probe, toolkit": partial(probe, recipe="toolkit"),
    "evaluation": evaluation,
    "vector": partial(vector, batch_size=3),
    "vector, one rank idle": partial(vector, batch_size=64),
    "sae_logits": sae_logits,
    **{
        name: lambda group, name=name: USES[name](tiny_model("gpt2"), group=group)
        for name in ("complete", "sweep")
    },
}


def rows_read(group):
    model = tiny_model("gpt2")
    with Forwards(model) as shapes:
        probe(group, model=model)
    return sum(rows for rows, _ in shapes)


def times_judged(group):
    asked = []
    sae_logits(group, lambda concept, candidates: asked.append(concept) or candidates)
    return len(asked)


def overflow(group):
    model = tiny_model("gpt2")
    model.transformer.wte.weight.data[TOKENIZER.encode("~")] = torch.inf
    probe(group, negatives=[*NEGATIVES, "oh~"], model=model)


def local_failure(group):
    def positives():
        yield from POSITIVES
        if group.rank() == 1:
            raise OSError("the disk went away", threading.Lock())  # which cannot be pickled

    probe(group, positives())


def outcome(function, *args):
    try:
        return function(*args)
    except Exception as error:
        return f"{type(error).__name__}: {error}"


def main(folder, rank):
    store = dist.FileStore(str(folder / "store"), 2)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=timedelta(seconds=60))
    world = dist.group.WORLD
    jobs = {
        "overflow": overflow,
        "local failure": local_failure,
        "own examples": lambda group: probe(group, POSITIVES[rank::2]),
        "no latent": partial(sae_logits, judge=lambda concept, candidates: []),
        "rows read": rows_read,
        "times judged": times_judged,
        **SHARED,
    }
    results = {name: outcome(job, world) for name, job in jobs.items()}
    for name in PARALLEL:
        config = DistributedConfig(tp_size=2)
        model = AutoModelForCausalLM.from_pretrained(folder / name, distributed_config=config)
        assert model.get_decoder().layers[0].mlp.up_proj.weight.to_local().shape[0] == 24
        results |= {(name, use): outcome(USES[use], model) for use in USES}
    results["fit by ranks of one model"] = outcome(partial(probe, model=model), world)
    for name in ("complete", "sweep"):
        results[f"{name} by ranks of one model"] = outcome(partial(USES[name], model, group=world))
    (folder / f"{rank}.pickle").write_bytes(pickle.dumps(results))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
