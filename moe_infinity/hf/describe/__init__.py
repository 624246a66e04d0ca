"""From transformers' modules to a `ModelSpec`. Parts suggest ops, and a trial proves them."""
