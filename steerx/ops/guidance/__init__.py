"""The ops of a guided decoding step, one a module. None of them is differentiable."""
