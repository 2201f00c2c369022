"""How near exports come to the steered model: python -m benchmarks.experiments.export FRENCH

FRENCH is a vector for granite-4.0-350m from the instruction "Answer in French."
"""

import sys
import tempfile
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import steerx

GLAD = ["I love this day", "What a joy it is", "So happy today"]
SAD = ["I hate this day", "What a pain it is", "So sad today"]


def load(name):
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32), AutoTokenizer.from_pretrained(
        name
    )


def show(model, tokenizer, vector, out):
    with tempfile.TemporaryDirectory() as folder:
        result = steerx.export(model, tokenizer, vector, Path(folder, out), approximate=True)
    print(model.name_or_path, vector.mode, result.format, f"{100 * result.error:.2g}%")


def main(french):
    model, tokenizer = load("ibm-granite/granite-4.0-350m")
    for out in "folder", "vector.gguf":
        show(model, tokenizer, steerx.load(french, model), out)
    for name in "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct":
        model, tokenizer = load(name)
        vector = steerx.SteeringVector.fit(model, tokenizer, GLAD, SAD, layers="all")
        show(model, tokenizer, vector, "folder")
    everywhere = dict.fromkeys(vector.directions, vector.directions[len(vector.directions) // 2])
    show(model, tokenizer, steerx.SteeringVector(everywhere, mode="project_out"), "folder")


if __name__ == "__main__":
    main(*sys.argv[1:])
