"""The decoding step as one CUDA graph."""
