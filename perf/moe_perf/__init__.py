"""Load tests, benchmarks against peers, and replays of eviction policies: `moe-perf`."""
