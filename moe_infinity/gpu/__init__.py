"""The GPU, its tier of the cache, and the split of work with the CPU."""
