"""Steer what a language model writes, without fine-tuning it."""

import lazy_loader

__version__ = "0.2.0"

# The names are in __init__.pyi. They load on first use, so that the command line starts without torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
