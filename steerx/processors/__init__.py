"""Logits processors that shift candidate tokens by a value."""
