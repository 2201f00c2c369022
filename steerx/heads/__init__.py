"""Value heads: the values of all candidates, from the state that gave their scores.

`head` and `bank` need only PyTorch, so that any engine can run them. `processor` is for transformers.
"""
