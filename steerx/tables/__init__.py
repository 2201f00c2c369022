"""Files of examples and of prompts, as people and spreadsheets save them. Nothing here imports torch."""

from steerx.tables.examples import Contrast, read_examples
from steerx.tables.prompts import Prompt, read_prompts

__all__ = ["Contrast", "Prompt", "read_examples", "read_prompts"]
