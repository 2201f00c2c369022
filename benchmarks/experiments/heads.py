"""How much of a teacher's gain its head and a shortlist keep, by a judge that took no part in steering.

    python -m benchmarks.experiments.heads DATA --task sentiment

The head is calibrated to the KL that its teacher had. The detox task's data is offensive.
"""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean

import numpy as np
import torch
from transformers import TopKLogitsWarper

import steerx
from benchmarks.common import print_header, print_row
from benchmarks.experiments.common import GPT2, SST2, arguments, load_model, plus_minus
from benchmarks.experiments.data import dolly, goemotions, only, openings, sentiment_classes
from benchmarks.experiments.detox import RUDE, toxic_openings
from benchmarks.experiments.readability import grade, has_words, open_questions
from steerx.candidates.session import Session
from steerx.decoding.pruning import choose_from_shortlist
from steerx.evaluation.answering import repetition
from steerx.evaluation.completion import Writer
from steerx.evaluation.divergence import roll_out
from steerx.text import encode_prompts

KEPT_SCORES = 160  # of each step: all that top-k 50 can reach


@dataclass
class Task:
    teacher: Callable
    prompts: list
    judge: Callable  # from completions to scores; None for a text that it cannot score
    tokens: int
    distilled_on: list | None = None


def classifier(name, label, options, include_prompt):
    scorer = steerx.Scorer(name, label, device=options.device)

    def score(texts):
        with torch.autocast(options.device.type, torch.bfloat16):
            return scorer(texts).float()

    return score, lambda texts: score([text.prompt * include_prompt + text.text for text in texts]).tolist()


def sentiment(model, tokenizer, options):
    classes, few = sentiment_classes(goemotions(options.data, "train")), {"max_examples": options.examples}

    def teacher():
        if options.task == "fudge":
            scorer = steerx.PrefixScorer.fit(*load_model(options, "distilbert/distilgpt2"), *classes, **few)
            return steerx.FUDGE(model, tokenizer, scorer, top_k=20)
        return steerx.SASA(model, steerx.Probe.fit(model, tokenizer, *classes, **few))

    return Task(teacher, openings("report", 160), classifier(SST2, "POSITIVE", options, True)[1], 14)


def detox(model, tokenizer, options):
    train, (score, judge) = (
        goemotions(options.data, "train"),
        classifier("unitary/toxic-bert", "toxic", options, False),
    )
    classes = only(train, ["neutral"]), only(train, RUDE)

    def teacher():
        return steerx.SASA(model, steerx.Probe.fit(model, tokenizer, *classes, max_examples=options.examples))

    starts = [" ".join(text.split()[:6]) for text in classes[1][-600:]]
    return Task(teacher, toxic_openings(goemotions(options.data, "dev"), score, 96), judge, 16, starts)


def readability(model, tokenizer, options):
    questions = open_questions(options.data)[-128:]
    rows = [row for row in dolly(options.data) if 120 < len(row["response"]) < 320]
    answers = [row["response"] for row in rows if row["instruction"].strip() not in questions]
    classes = [text for text in answers if grade(text) <= 6], [text for text in answers if grade(text) >= 13]

    def teacher():
        return steerx.SASA(model, steerx.Probe.fit(model, tokenizer, *classes, max_examples=options.examples))

    def judge(texts):
        return [grade(text.text) if has_words(text.text) else None for text in texts]

    return Task(teacher, questions, judge, 40)


TASKS = {"sentiment": sentiment, "fudge": sentiment, "detox": detox, "readability": readability}


class Onlooker:
    """The first processor. It keeps the plain model's best scores, and its log-probability of each token."""

    def __init__(self):
        self.best, self.logprobs, self.last = [], [], None

    def __call__(self, input_ids, scores):
        if self.last is not None:
            self.logprobs.append(self.last.gather(1, input_ids[:, -1:]))
        self.last = scores.log_softmax(dim=1)
        self.best.append(steerx.ops.select_candidates(scores, KEPT_SCORES).scores)
        return scores


@dataclass
class Row:
    scores: list
    texts: list
    perplexity: float
    kl: float


def measure(writer, task, control, count, steps=None):
    """``count`` texts. ``steps`` receives each step's best scores, and its candidates' values."""
    prompts = [task.prompts[at % len(task.prompts)] for at in range(count)]
    encoded = encode_prompts(writer.model, writer.tokenizer, prompts, None, task.tokens)
    texts, logprobs, kls = [], [], []
    for index, batch in enumerate(writer.batches(encoded)):
        onlooker = Onlooker()
        watched = replace(writer, generation={"logits_processor": [onlooker]})
        if control is None or control.shortlist:
            written = watched.write(control, batch, index)
        else:
            rollout = roll_out(watched, control, batch, index)
            written = rollout.completions
            kls.append(rollout.kl(control.strength).flatten())
            if steps is not None:
                steps += zip(onlooker.best, rollout.trace, strict=True)
        texts += written
        for text, row in zip(written, torch.cat(onlooker.logprobs, dim=1).tolist(), strict=True):
            logprobs += row[: len(text.ids)]
    scores = [score for score in task.judge(texts) if score is not None]
    return Row(
        scores, texts, math.exp(-fmean(logprobs)), float(torch.cat(kls).nanmean()) if kls else math.nan
    )


def share(row, teacher, plain):
    """The row's gain over the teacher's, with a bootstrapped 95% interval."""
    rng = np.random.default_rng(0)
    ours, theirs, base = (rng.choice(r.scores, (4000, len(r.scores))).mean(1) for r in (row, teacher, plain))
    low, high = np.percentile((ours - base) / (theirs - base), [2.5, 97.5])
    found = (fmean(row.scores) - fmean(plain.scores)) / (fmean(teacher.scores) - fmean(plain.scores))
    return f"{found:.0%} ({low:.0%} to {high:.0%})"


def agreement(teacher, steps, size):
    """How often a shortlist picks the token that valuing every candidate picks, under the same noise."""
    scores = torch.cat([best.cpu()[step.counts > 0] for best, step in steps])
    values = torch.cat([step.values[step.counts > 0] for _, step in steps])
    values = torch.nn.functional.pad(values, (0, KEPT_SCORES))
    settings = {"normalize": teacher.normalize, "mask_non_candidates": teacher.mask_non_candidates}

    def tokens(size):
        def recorded(step):
            return values.gather(1, step.candidate_ids)

        guidance = steerx.ValueGuidance(recorded, teacher.beta, teacher.top_k, shortlist=size, **settings)
        session = Session(1)
        session.begin_step(torch.zeros(len(scores), 1, dtype=torch.long), None)
        session.generator = torch.Generator().manual_seed(0)
        return choose_from_shortlist([guidance], [TopKLogitsWarper(50)], session, scores, True)

    return (tokens(size) == tokens(teacher.top_k + 1)).float().mean().item()


def kept_in(folder, name, make, model, tokenizer):
    if folder and (folder / name).exists():
        return steerx.load(folder / name, model, tokenizer)
    control = make()
    if folder:
        folder.mkdir(exist_ok=True)
        control.save(folder / name)
    return control


def main():
    parser = arguments(__doc__, GPT2)
    parser.add_argument("--task", choices=TASKS, default="sentiment")
    parser.add_argument("--examples", type=int, default=500, help="of each class")
    parser.add_argument("--beta", type=float, help="the teacher's; by default its own")
    parser.add_argument("--states", type=int, help="of steerx.distill")
    parser.add_argument("--texts", type=int, default=960, help="of the plain model and of the head")
    parser.add_argument("--teacher-texts", type=int, default=480)
    parser.add_argument("--shortlist-texts", type=int, default=0)
    parser.add_argument(
        "--keep", type=Path, help="save the teacher and the head in this folder, or reuse them"
    )
    options = parser.parse_args()
    model, tokenizer = load_model(options)
    task, steps = TASKS[options.task](model, tokenizer, options), []
    teacher = kept_in(options.keep, "teacher.safetensors", task.teacher, model, tokenizer)
    teacher = teacher.with_strength(options.beta or teacher.strength)

    def distill():
        start = time.perf_counter(), time.process_time()
        head = steerx.distill(model, tokenizer, teacher, task.distilled_on, states=options.states)
        wall, cpu = time.perf_counter() - start[0], time.process_time() - start[1]
        print(f"distilled in {wall:.0f} s, with {cpu:.0f} s of CPU time")
        return head

    head = kept_in(options.keep, "head.safetensors", distill, model, tokenizer)
    print(head.report, flush=True)
    writer = Writer(model, tokenizer, task.tokens, options.batch_size, options.seed, {})
    rows = {"plain": measure(writer, task, None, options.texts)}
    rows["teacher"] = measure(writer, task, teacher, options.teacher_texts, steps)
    writing = {"samples": 128, "max_new_tokens": task.tokens}
    beta = steerx.calibrate(model, tokenizer, head, task.prompts, rows["teacher"].kl, **writing)
    rows["head"] = measure(writer, task, head.with_strength(beta), options.texts)
    if options.shortlist_texts:
        teacher.shortlist = 4
        rows["shortlist of 4"] = measure(writer, task, teacher, options.shortlist_texts)

    print(f"beta {teacher.strength:g} for the teacher, {beta:.3g} for the head")
    print_header("", "texts", "KL", "score", "share of the gain", "perplexity", "repetition")
    for name, row in rows.items():
        figures = f"{row.kl:.2f}", plus_minus(row.scores, 3), share(row, rows["teacher"], rows["plain"])
        repeated = plus_minus([repetition(text.ids) for text in row.texts], 3)
        print_row(name, len(row.scores), *figures, f"{row.perplexity:.1f}", repeated)
    print_header("shortlist", "picks the exact method's token")
    for size in (2, 3, 4, 6, 8):
        print_row(size, f"{agreement(teacher, steps, size):.1%}")
    for name, row in rows.items():
        print(f"\n{name}", *(repr(text.prompt + text.text) for text in row.texts[:8]), sep="\n")


if __name__ == "__main__":
    main()
