"""Trying K next tokens in one forward over a shared prefix."""
