"""transformers' own modules on a flat batch, for layers that have no description."""
