"""transformers' `forward` and `generate`, on our state and within our budget."""
