"""GGUF files: their names, settings and vocabularies, and undoing what the converter did."""
