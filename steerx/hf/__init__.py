"""Everything that depends on transformers' internals. No other package may."""
