"""transformers' modules without their weights, and where those are."""
