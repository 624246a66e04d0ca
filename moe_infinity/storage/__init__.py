"""Reading weights from disk: sources, the store, the reader."""
