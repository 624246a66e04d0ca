"""Serve many requests at once: scheduling, KV memory, sampling and the step loop."""
