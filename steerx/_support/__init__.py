"""Plumbing that every layer shares: argument checks, limits, files, ranks and progress."""
