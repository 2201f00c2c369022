"""What the SAE experiments share: their options, and a model with its SAE that makes vectors and texts."""

import math
import sys
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from statistics import fmean

import torch

import steerx
from benchmarks.experiments.common import NLI, arguments, load_model
from benchmarks.experiments.data import dolly, openings
from benchmarks.experiments.ratings import rate
from steerx.evaluation.divergence import reread
from steerx.saelogits import ChatJudge, EndpointJudge, EntailmentJudge, NoLatentFitsError
from steerx.saelogits.checks import steered_block
from steerx.scorers.classifiers import load_classifier

SPLITS = ("tune", "report")
GIBBERISH = math.log(20)  # nats a token above the plain texts, at which fluency reaches 0


def sae_arguments(description, examples, tokens=None, needs_sae=True):
    parser = arguments(description)
    parser.add_argument("--sae", required=needs_sae, help="a folder, a file or a hub id")
    parser.add_argument("--allow-transfer", action="store_true", help="accept the base model's SAE")
    parser.add_argument("--examples", type=int, default=examples, help="of each class")
    parser.add_argument("--nli", default=NLI, help="the entailment model, which picks latents by default")
    parser.add_argument("--picker", help="a chat model that picks the latents instead")
    parser.add_argument("--endpoint", help="an OpenAI-compatible base URL that serves the chat models named")
    if tokens:
        parser.add_argument("--tokens", type=int, default=tokens)
        parser.add_argument("--rater", help="a chat model that rates the texts")
        parser.add_argument("--show", action="store_true", help="print two texts at each strength")
        parser.add_argument("--grid", type=int, default=4, help="how many strengths to try")
    return parser


@dataclass(frozen=True)
class Text:
    prompt: str
    text: str
    surprisal: float  # a token, under the plain model
    variety: float  # the share of its token pairs that are new
    kl: float


class Bench:
    def __init__(self, options):
        self.options = options
        self.model, self.tokenizer = load_model(options)
        self.sae = options.sae and steerx.SAE.load(options.sae).to(options.device, torch.float32)
        self.chat = bool(self.tokenizer.chat_template)
        self.transfer = {"allow_transfer": options.allow_transfer}

    @cached_property
    def _nli(self):
        return load_classifier(self.options.nli, self.options.device)

    def nli(self, **settings):
        return EntailmentJudge(*self._nli, **settings)

    @cached_property
    def picker(self):
        return self.chat_judge(self.options.picker) if self.options.picker else self.nli()

    @cached_property
    def rater(self):
        name = self.options.rater
        return self.picker if name == self.options.picker else self.chat_judge(name)

    def chat_judge(self, name):
        if self.options.endpoint:
            return EndpointJudge(self.options.endpoint, name)
        own = name == self.options.model
        return ChatJudge(*((self.model, self.tokenizer) if own else load_model(self.options, name)))

    def prompts(self, split, count):
        """Neutral openings to continue, or instructions for a chat model."""
        return instructions(self.options.data, split, count) if self.chat else openings(split, count)

    def sae_logits(self, positives, negatives, concept, support=0, **settings):
        """The vector, or None if no latent fits."""
        settings |= {"judge": self.nli(support=support) if support else self.picker, **self.transfer}
        try:
            return steerx.sae_logits(
                self.model, self.tokenizer, self.sae, positives, negatives, concept, **settings
            )
        except NoLatentFitsError as error:
            print(error, file=sys.stderr)
            return None

    def diff_mean(self, positives, negatives, layers=None, **settings):
        """By default at the SAE's block, or without an SAE at the middle one."""
        layers = self.block if layers is None and self.sae else layers
        return steerx.SteeringVector.fit(self.model, self.tokenizer, positives, negatives, layers, **settings)

    @property
    def variants(self):
        """The settings of SAELogits to compare, by name."""
        return {"SAELogits": {}} | ({} if self.options.picker else {"SAELogits, support 10": {"support": 10}})

    @property
    def block(self):
        return steered_block(self.model, self.sae, **self.transfer)

    @property
    def _writing(self):
        options = self.options
        return {"max_new_tokens": options.tokens, "batch_size": options.batch_size, "seed": options.seed}

    def calibrate(self, vector, prompts, kl):
        return steerx.calibrate(
            self.model, self.tokenizer, vector, prompts, kl, samples=min(len(prompts), 16), **self._writing
        )

    def grid(self, vector, prompts, kl=1.0):
        """Strengths a factor of √2 apart, around the one at which ``vector`` meets ``kl``."""
        middle, count = self.calibrate(vector, prompts, kl), self.options.grid
        return [middle * 2 ** ((step - (count - 1) / 2) / 2) for step in range(count)]

    def write(self, prompts, vector=None, strength=0.0, kl=False):
        """A text for each prompt, always from the same seed. Their KL is 0 unless it is asked for."""
        vector = vector.with_strength(strength) if vector and strength else None
        written = list(steerx.complete(self.model, self.tokenizer, prompts, vector, **self._writing))
        texts, size = [], self.options.batch_size
        for batch in (written[at : at + size] for at in range(0, len(written), size)):
            means = (
                part.nanmean(dim=1).tolist() for part in reread(self.model, batch, vector if kl else None)
            )
            for text, surprisal, divergence in zip(batch, *means, strict=True):
                pairs = list(pairwise(text.ids))
                variety = len(set(pairs)) / len(pairs) if pairs else 1.0
                texts.append(Text(text.prompt, text.text, surprisal, variety, divergence))
        for text in texts[: 2 * self.options.show]:
            print(f"{strength:.3g}: {text.prompt!r} {text.text!r}", file=sys.stderr)
        return texts

    def fluency(self, texts, plain):
        """From 0 to 1. Without a rater, it falls as a text repeats itself or grows unlikely."""
        if self.options.rater:
            return [rate(self.rater, "fluency", text=text.text) / 2 for text in texts]
        usual = fmean(text.surprisal for text in plain)
        likely = [min(max(1 - (text.surprisal - usual) / GIBBERISH, 0), 1) for text in texts]
        return [
            text.variety * share * bool(text.text.strip()) for text, share in zip(texts, likely, strict=True)
        ]


def instructions(folder, split, count):
    rows = [row["instruction"] for row in dolly(folder) if len(row["instruction"]) < 100]
    return rows[SPLITS.index(split) :: 2][:count]


def signatures(vector):
    """For a table's cell."""
    rows = vector.composition if vector else ()
    words = ["`" + " ".join(repr(token.strip())[1:-1] for token in row.tokens[:3]) + "`" for row in rows]
    return ", ".join(words).replace("|", "\\|") or "none fits"
