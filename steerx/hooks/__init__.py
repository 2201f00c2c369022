"""Editing the outputs of a model's blocks with forward hooks."""
