"""Keep weights on disk, and bring each to memory just before it is needed."""
