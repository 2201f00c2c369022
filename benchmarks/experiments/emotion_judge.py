"""A judge of emotions that takes no part in steering: a small encoder, fine-tuned on GoEmotions."""

import random
from statistics import fmean

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer, get_linear_schedule_with_warmup

import steerx
from benchmarks.experiments.common import SST2

BATCH = 16


def train(texts, device, count=700, seed=0):
    """``(model, tokenizer)`` from ``{label: texts}``. Each label is shown ``count`` times."""
    torch.manual_seed(seed)
    tokenizer = AutoTokenizer.from_pretrained(SST2)
    model = AutoModelForSequenceClassification.from_pretrained(
        SST2, id2label=dict(enumerate(texts)), ignore_mismatched_sizes=True
    ).to(device)
    model.get_input_embeddings().requires_grad_(False)
    rows = [(own[i % len(own)], label) for label, own in enumerate(texts.values()) for i in range(count)]
    shuffle = random.Random(seed).shuffle
    shuffle(rows)
    rows.sort(key=lambda row: len(tokenizer.encode(row[0])))  # so that a batch has no padding
    batches = [rows[start : start + BATCH] for start in range(0, len(rows), BATCH)]
    shuffle(batches)
    optimizer = torch.optim.AdamW(model.train().parameters(), lr=1e-4, fused=True)
    schedule = get_linear_schedule_with_warmup(optimizer, len(batches) // 10, len(batches))
    for batch in batches:
        shown, labels = zip(*batch, strict=True)
        inputs = tokenizer(list(shown), padding=True, truncation=True, max_length=64, return_tensors="pt")
        model(**inputs.to(device), labels=torch.tensor(labels, device=device)).loss.backward()
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    return model.eval(), tokenizer


def scorers(source, emotions, device):
    """A scorer for each emotion, all on one copy of the model."""
    model = steerx.Scorer(source, 0, device=device).model
    return {emotion: steerx.Scorer(model, emotion) for emotion in emotions}


def recall(judge, texts):
    """The share of an emotion's ``texts`` for which it is the likeliest of the judge's; the mean of those."""
    first, columns = next(iter(judge.values())), [scorer.readout.column for scorer in judge.values()]
    likeliest = (first.outputs(texts[emotion])[:, columns].argmax(dim=1) for emotion in judge)
    return fmean(float((found == at).float().mean()) for at, found in enumerate(likeliest))
