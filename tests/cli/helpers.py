from tests.probe.helpers import random_texts

POSITIVES = random_texts(20, "abcdef", seed=0)
NEGATIVES = random_texts(20, "uvwxyz", seed=1)
PROMPTS = ["One", "And two", "Thrée", "Four, at last", "Five"]
