"""From labelled texts to the hidden states that fits learn from."""
