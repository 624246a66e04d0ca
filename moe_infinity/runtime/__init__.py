"""Plan and run a `ModelSpec`: in the C core, or in torch."""
