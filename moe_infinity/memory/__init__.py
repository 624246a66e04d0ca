"""The budget, footprints, the arena, and the host's limits."""
