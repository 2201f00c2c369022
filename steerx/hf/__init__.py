"""Reading a transformers model: its structure, states, identity and weights."""
