"""Encoding and decoding with a sparse autoencoder. Neither is differentiable."""
