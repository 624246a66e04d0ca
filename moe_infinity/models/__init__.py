"""Stock transformers modules, with their large weights hollowed out and served by the cache."""
