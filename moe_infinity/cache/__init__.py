"""The experts that are in memory: slots, eviction, prefetch, traces."""
