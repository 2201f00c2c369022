"""What a competent user would write, or install, in place of steerx's features. The model is GPT-2."""

import torch

from steerx.probe.probe import DEFAULT_SHRINKAGE


@torch.no_grad()
def discriminant(model, tokenizer, positives, negatives):
    """A shrunk Fisher discriminant on every prefix, from padded batches of 16."""
    classes, seen = [], []
    with model.transformer.h[-1].register_forward_hook(lambda _, __, states: seen.append(states)):
        for texts in (positives, negatives):
            states = []
            for at in range(0, len(texts), 16):
                inputs = tokenizer(texts[at : at + 16], padding=True, return_tensors="pt")
                model.transformer(**inputs, use_cache=False)
                states.append(seen.pop()[:, 1:][inputs.attention_mask[:, 1:] == 1])
            classes.append(torch.cat(states).double())
    centred = torch.cat([states - states.mean(dim=0) for states in classes])
    covariance, variances = centred.T @ centred / (len(centred) - 2), torch.cat(classes).var(dim=0)
    shrunk = (1 - DEFAULT_SHRINKAGE) * covariance + DEFAULT_SHRINKAGE * variances.diag()
    return torch.linalg.solve(shrunk, classes[0].mean(dim=0) - classes[1].mean(dim=0))


def steering_vectors(model, tokenizer, positives, negatives, block):
    from steering_vectors import train_steering_vector

    pairs = list(zip(positives, negatives, strict=True))
    return train_steering_vector(model, tokenizer, pairs, [block], batch_size=16).layer_activations[block]


@torch.no_grad()
def logprobs(model, input_ids, continuation_ids, processor=None):
    ids, length = torch.cat([input_ids, continuation_ids], dim=1)[:, :-1], continuation_ids.shape[1]
    logits = model(ids, use_cache=False, logits_to_keep=length).logits
    if processor:
        steps = [processor(ids[:, : input_ids.shape[1] + at], logits[:, at]) for at in range(length)]
        logits = torch.stack(steps, dim=1)
    return logits.log_softmax(dim=-1).gather(2, continuation_ids[..., None])[..., 0]


@torch.no_grad()
def lens(model, tokenizer, rows):
    norm = model.transformer.ln_f
    logits, ids = model.lm_head(norm(rows) - norm.bias).topk(5)
    tokenizer.batch_decode(ids.view(-1, 1))
    return logits


@torch.no_grad()
def sweep(model, tokenizer, vector, prompts, strengths, judge, **options):
    """Score, perplexity and KL at each strength. Generation's logits are kept, so one more forward does."""
    ((block, direction),), rows = vector.directions.items(), []
    for strength in strengths:
        texts, surprisals, kls = [], [], []
        for at in range(0, len(prompts), 16):
            inputs = tokenizer(prompts[at : at + 16], padding=True, padding_side="left", return_tensors="pt")
            with model.transformer.h[block].register_forward_hook(
                lambda _, __, h, s=strength: h + s * direction
            ):
                output = model.generate(**inputs, return_dict_in_generate=True, output_logits=True, **options)
            steered = plain = torch.stack(output.logits, dim=1).log_softmax(dim=-1)
            new = output.sequences[:, -steered.shape[1] :]
            ended = new == tokenizer.eos_token_id
            written = ended.cumsum(dim=1) - ended.long() == 0
            if strength:
                mask = torch.cat([inputs.attention_mask, torch.ones_like(new)], dim=1)[:, :-1]
                positions = (mask.cumsum(dim=1) - 1).clamp(min=0)
                ids, keep = output.sequences[:, :-1], new.shape[1]
                logits = model(ids, attention_mask=mask, position_ids=positions, logits_to_keep=keep).logits
                plain = logits.log_softmax(dim=-1)
            kls.append((steered.exp() * (steered - plain)).sum(dim=-1)[written])
            surprisals.append(-plain.gather(2, new[..., None])[..., 0][written])
            texts += tokenizer.batch_decode(new, skip_special_tokens=True)
        verdicts = judge(texts, batch_size=16)
        scores = [row["score"] if row["label"] == "POSITIVE" else 1 - row["score"] for row in verdicts]
        figures = torch.tensor(scores).mean(), torch.cat(surprisals).mean().exp(), torch.cat(kls).mean()
        rows.append([float(figure) for figure in figures])
    return rows
