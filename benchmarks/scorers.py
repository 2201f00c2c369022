"""Time FUDGE and RAD beside the plain algorithms, and measure what FUDGE does to GPT-2's text.

python -m benchmarks.scorers text causal effect
"""

import argparse
from functools import partial

import torch
import transformers

import steerx
from benchmarks import common
from benchmarks.baselines import CopiedCache, Guided, extended, text_logits

CLASSIFIER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
JUDGE = "facebook/bart-large-mnli"
FAST = {"custom_generate": steerx.decode, "optimize": True}
SUBJECTS = ("The book", "The city", "My neighbour", "The meeting", "This restaurant", "The weather")
SUBJECTS += ("The new law", "Our hotel", "The film", "His job")
NEUTRAL = [f"{subject} {verb}" for subject in SUBJECTS for verb in ("was", "is", "has", "seems")]


def call(model, input_ids, tokens, processor, **options):
    options = {"do_sample": True, "max_new_tokens": tokens, "min_new_tokens": tokens, **options}
    processors = [] if processor is None else [processor]
    inputs = {"attention_mask": torch.ones_like(input_ids), "pad_token_id": model.config.eos_token_id}
    return partial(model.generate, input_ids, logits_processor=processors, **inputs, **options)


def check_same_greedy_text(*calls):
    texts = [make(do_sample=False)() for make in calls]
    assert all(torch.equal(text, texts[0]) for text in texts), "the routes disagree"


def estimate(model, text, start, processor, steps):
    """Seconds that ``processor`` takes over a whole text, from ``steps`` evenly spaced tokens of it."""
    tokens, total = text.shape[1] - start, 0.0
    for step in range(steps):
        ids = text[:, : start + int((step + 0.5) * tokens / steps)]
        total += common.seconds(partial(processor, ids, model(ids).logits[:, -1]), model.device)
    return total * tokens / steps


def text_scorer(model, tokenizer, args):
    classifier = transformers.AutoModelForSequenceClassification.from_pretrained(CLASSIFIER).to(model.device)
    pair = (classifier, transformers.AutoTokenizer.from_pretrained(CLASSIFIER))
    logits = partial(text_logits, tokenizer, *pair)
    methods = {
        "FUDGE, k=50": (steerx.FUDGE, Guided(lambda *step: logits(*step).log_softmax(-1)[:, 1], 4.0, 50)),
        "RAD, k=20": (steerx.RAD, Guided(lambda *step: logits(*step).softmax(-1)[:, 1], 10.0, 20)),
    }
    prompts = [tokenizer(text, return_tensors="pt").input_ids.to(model.device) for text in NEUTRAL[::9]]
    common.print_header("ms a token", "new tokens", "plain algorithm", "drop-in", "decode, optimize")
    for name, (method, baseline) in methods.items():
        ours = method(model, tokenizer, pair, "POSITIVE")
        few = partial(call, model, prompts[0], 4)
        check_same_greedy_text(partial(few, baseline), partial(few, ours), partial(few, ours, **FAST))
        for tokens in (30, 128):
            times = torch.zeros(3)
            for seed, prompt in enumerate(prompts[: args.repeats]):
                torch.manual_seed(seed)
                fast, texts = call(model, prompt, tokens, ours, **FAST), []
                times[2] += common.seconds(lambda fast=fast, texts=texts: texts.append(fast()), model.device)
                # Scoring every candidate takes minutes a text, and depends on little but the length.
                times[:2] += common.seconds(call(model, prompt, tokens, None), model.device)
                for column, processor in enumerate((baseline, ours)):
                    times[column] += estimate(
                        model, texts[0], prompt.shape[1], processor, args.steps or tokens
                    )
            plain, *others = (1e3 * times / tokens / args.repeats).tolist()
            common.print_row(
                name, tokens, f"{plain:.0f}", *(f"{ms:.0f} ({plain / ms:.1f}x)" for ms in others)
            )


def causal_scorer(model, tokenizer, args):
    """distilgpt2 with an untrained head: the time does not depend on what the head has learnt."""
    reward = transformers.AutoModelForSequenceClassification.from_pretrained(
        "distilbert/distilgpt2", num_labels=1
    )
    reward.to(model.device).config.pad_token_id = tokenizer.eos_token_id
    reward.score.weight.data /= 10  # keep the rewards away from 0 and 1
    text = common.story_prompts(tokenizer, 256 + 17).to(model.device)
    scores = model(text).logits[0, 255:]

    def copied():
        forward = CopiedCache(reward)
        return Guided(lambda *step: forward(*step).logits[:, 0].sigmoid(), 10.0, 20)

    routes = {
        "from scratch": (lambda: Guided(lambda *s: reward(extended(*s)).logits[:, 0].sigmoid(), 10.0, 20), 1),
        "cache copied K times": (copied, 16),
        "steerx": (lambda: steerx.RAD(model, tokenizer, (reward, tokenizer)), 16),
    }
    # Each step continues with the best candidate, as generation continues with one of them.
    for step in range(1, 17):
        text[0, 255 + step] = scores[step - 1].argmax()

    def steps(processor, first, last):
        return [processor(text[:, : 256 + step], scores[step][None]) for step in range(first, last + 1)]

    def prepare(make, tokens):
        processor = make()
        if tokens > 1:
            steps(processor, 0, 0)  # reads the prefix
        return partial(steps, processor, 1, tokens)

    results = [steps(make(), 0, 0)[0] for make, _ in routes.values()]
    for result in results:
        torch.testing.assert_close(result, results[0], atol=1e-2, rtol=0)
    routes = {name: (partial(prepare, *route), route[1]) for name, route in routes.items()}
    times = common.side_by_side(routes, args.repeats, model.device)
    common.print_header("causal scorer, K=20, 256-token prefix", "ms a step", "against steerx")
    for name, ms in times.items():
        common.print_row(name, f"{ms:.0f}", f"{ms / times['steerx']:.1f}x")


def effect(model, tokenizer, args):
    fudge = steerx.FUDGE(model, tokenizer, CLASSIFIER)
    judge = transformers.pipeline("zero-shot-classification", JUDGE, device=model.device)
    inputs = tokenizer(NEUTRAL, return_tensors="pt", padding=True).to(model.device)
    options = {
        "do_sample": True,
        "max_new_tokens": 24,
        "min_new_tokens": 24,
        "pad_token_id": tokenizer.eos_token_id,
    }
    common.print_header(
        f"{len(NEUTRAL)} prompts",
        "positive: steering classifier",
        "positive: judge",
        "perplexity",
        "first text",
    )
    for name, processors in {"plain": [], "FUDGE, beta 4": [fudge]}.items():
        torch.manual_seed(0)
        output = steerx.generate(model, **inputs, **options, logits_processor=processors)
        texts = tokenizer.batch_decode(output, skip_special_tokens=True)
        verdicts = judge(
            texts, ["positive", "negative"], hypothesis_template="The sentiment of this text is {}."
        )
        judged = sum(verdict["labels"][0] == "positive" for verdict in verdicts)
        positive = int((fudge.value.scorer(texts) > 0.5).sum())
        perplexity = (-steerx.logprobs(model, continuation_ids=output[:, -24:], **inputs).mean()).exp()
        shares = (f"{count / len(texts):.0%}" for count in (positive, judged))
        common.print_row(name, *shares, f"{perplexity:.1f}", " ".join(texts[0].split()))


@torch.no_grad()
def main():
    parts = {"text": text_scorer, "causal": causal_scorer, "effect": effect}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--repeats", type=int, choices=range(1, 6), default=3)
    parser.add_argument(
        "--steps", type=int, default=2, help="steps timed of routes that score all; 0 for every one"
    )
    args = parser.parse_args()
    common.start(args.device)
    model = transformers.AutoModelForCausalLM.from_pretrained("openai-community/gpt2").to(args.device)
    tokenizer = transformers.AutoTokenizer.from_pretrained("openai-community/gpt2", padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    for part in args.parts:
        parts[part](model, tokenizer, args)


if __name__ == "__main__":
    main()
