"""Files of examples and of prompts, as people and spreadsheets save them. Nothing here imports torch."""

from steerx.tables.examples import Contrast, read_examples
from steerx.tables.prompts import read_prompts
from steerx.tables.turns import Prompt

__all__ = ["Contrast", "Prompt", "read_examples", "read_prompts"]
