"""All that knows transformers' internals."""
