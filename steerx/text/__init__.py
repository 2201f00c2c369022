"""From prompts and conversations to token ids, and from replies back to text."""
