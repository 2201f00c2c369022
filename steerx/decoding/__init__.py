"""steerx's decoding loop, its choice of tokens, and log-probabilities."""
