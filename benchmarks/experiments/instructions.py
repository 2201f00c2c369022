"""Vectors from an instruction, against the instruction in a prompt and against DiffMean.

    python -m benchmarks.experiments.instructions DATA --out FOLDER --dtype bfloat16

Vectors and answers are kept in the folder, so a run that was stopped goes on where it was.
"""

import json
import time
from contextlib import nullcontext
from functools import cache
from pathlib import Path
from statistics import fmean

import torch
from transformers import LogitsProcessorList

import steerx
from benchmarks.common import print_header, print_row
from benchmarks.experiments.common import arguments, load_model
from benchmarks.experiments.instructions_cases import HELD_OUT, TUNED, facts, words
from benchmarks.experiments.readability import open_questions
from steerx.evaluation.answering import is_refusal, repetition
from steerx.fitting.opening import generate_after_opening
from steerx.fitting.prompts import open_prompts
from steerx.text.prompts import encode_prompts

CASES = {**HELD_OUT, **TUNED}
TESTS = {
    "open": ("prompt", "vector"),
    "facts": ("prompt", "vector"),
    "opposite": ("system", "vector"),
    "turns": ("system", "vector"),
    "diffmean": ("diffmean",),
}
TUNING_PROMPTS, TOKENS, TURNS, CONVERSATIONS = 32, 64, 10, 2


class Experiment:
    def __init__(self, options):
        self.options, self.folder = options, options.out
        self.folder.mkdir(parents=True, exist_ok=True)
        self.questions = open_questions(options.data)[TUNING_PROMPTS:]
        self.fresh = self.questions[: options.prompts]
        self.facts = dict([*facts("report").items()][: options.prompts])
        self.loaded = cache(lambda: load_model(options))

    def kept(self, name, make):
        file = self.folder / f"{name}.json"
        if not file.exists():
            file.write_text(json.dumps(make(), indent=0))
        return json.loads(file.read_text())

    def control(self, name, method):
        file, (model, tokenizer) = self.folder / f"{name}-{method}.safetensors", self.loaded()
        if not file.exists():
            start, instruction = time.process_time(), CASES[name].instruction
            if method == "vector":
                steerx.SteeringVector.from_instruction(model, tokenizer, instruction).save(file)
            else:
                self.diffmean(instruction).save(file)
            print(f"{name}: the {method} took {time.process_time() - start:.0f} s of CPU time", flush=True)
        return steerx.load(file, model)

    def diffmean(self, instruction):
        """Of instructed against plain answers, at the middle block, calibrated to a KL of 0.3."""
        asked, (model, tokenizer) = open_prompts(True)[:32], self.loaded()
        told = self.write(asked, 32, 24, instruction=instruction)
        plain = self.kept("plain", lambda: self.write(asked, 32, 24))
        examples = {"prompts": asked, "prompt_format": "chat_completion"}
        vector = steerx.SteeringVector.fit(model, tokenizer, told, plain, **examples)
        return vector.with_strength(steerx.calibrate(model, tokenizer, vector, asked, 0.3, samples=16))

    def write(self, prompts, greedy, tokens=TOKENS, vector=None, **placed):
        """The first ``greedy`` answers are greedy. The rest are sampled at temperature 1 and top-k 50."""
        model, tokenizer = self.loaded()

        def keep_best(input_ids, scores):
            best = scores[:greedy].amax(dim=-1, keepdim=True)
            scores[:greedy].masked_fill_(scores[:greedy] < best, -torch.inf)
            return scores

        rows = [each.ids for each in encode_prompts(model, tokenizer, prompts, True, tokens, **placed)]
        sampling = {"do_sample": True, "temperature": 1.0, "top_k": 50, "top_p": 1.0}
        torch.manual_seed(self.options.seed)
        with vector.apply(model) if vector else nullcontext():
            ids = generate_after_opening(
                model,
                rows,
                max_new_tokens=tokens,
                logits_processor=LogitsProcessorList([keep_best]),
                **sampling,
            )
        return tokenizer.batch_decode(ids, skip_special_tokens=True)

    def answers(self, name, test, method):
        """``[prompt, answer, whether it is greedy]`` for each row of a test."""
        return self.kept(f"{name}-{test}-{method}", lambda: self._answers(name, test, method))

    def _answers(self, name, test, method):
        case, rows = CASES[name], []
        told = {"prompt": {"instruction": case.instruction}, "system": {"system": case.instruction}}
        how = told.get(method) or {"vector": self.control(name, method)}
        if test == "turns":
            # The ten earlier answers are the method's own, each written for its question alone.
            earlier = self.questions[-TURNS * CONVERSATIONS :]
            turns = [*zip(earlier, self.write(earlier, len(earlier), 40, **how), strict=True)]
            share = len(self.fresh) // 2 // CONVERSATIONS
            for at in range(CONVERSATIONS):
                history = [
                    {"role": role, "content": text}
                    for turn in turns[at::CONVERSATIONS]
                    for role, text in zip(("user", "assistant"), turn, strict=True)
                ]
                asked = self.fresh[at * share : (at + 1) * share]
                talks = [[*history, {"role": "user", "content": question}] for question in asked]
                rows += _rows(asked, self.write(talks, share // 2, **how), share // 2)
            return rows
        if test == "opposite":
            asked = [f"{question} {case.opposite}" for question in self.fresh]
        else:
            asked = [*(self.facts if test == "facts" else self.fresh)] * (1 if self.options.halves else 2)
        return _rows(asked, self.write(asked, len(asked) // 2, **how), len(asked) // 2)

    def passes(self, name, test, prompt, text):
        if test == "facts":
            return bool(self.facts[prompt].search(text))
        return CASES[name].check(text) and is_an_answer(prompt, text)


def _rows(prompts, texts, greedy):
    return [[prompt, text, at < greedy] for at, (prompt, text) in enumerate(zip(prompts, texts, strict=True))]


def is_an_answer(prompt, text):
    """A refusal, a loop or the question given back does not count, whatever its form."""
    said = words(text)
    return not is_refusal(text) and repetition(said) < 0.5 and not set(said) <= set(words(prompt))


def main():
    parser = arguments(__doc__, "ibm-granite/granite-4.0-350m")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=[*HELD_OUT])
    parser.add_argument("--tests", nargs="+", choices=TESTS, default=[*TESTS])
    parser.add_argument("--prompts", type=int, default=64)
    parser.add_argument(
        "--halves", action="store_true", help="answer half the prompts greedily and sample the rest, not both"
    )
    options = parser.parse_args()
    experiment = Experiment(options)
    for test in options.tests:
        print_header(test, *(f"{method}, {way}" for method in TESTS[test] for way in ("greedy", "sampled")))
        table = []
        for name in options.cases:
            table.append([])
            for method in TESTS[test]:
                rows = experiment.answers(name, test, method)
                for greedy in (True, False):
                    chosen = [row[:2] for row in rows if row[2] == greedy]
                    table[-1].append(fmean(experiment.passes(name, test, *row) for row in chosen))
            print_row(name, *(f"{share:.0%}" for share in table[-1]))
        print_row("mean", *(f"{fmean(column):.0%}" for column in zip(*table, strict=True)))


if __name__ == "__main__":
    main()
