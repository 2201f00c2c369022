"""Training a value head to imitate logits processors."""
