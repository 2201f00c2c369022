"""Encoding and decoding with a sparse autoencoder. Neither is differentiable. See docs/reference/saes.md."""
