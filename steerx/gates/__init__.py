"""Controls that let another one act on only some prompts, or on a part of the reply."""
