"""The torch executor on a GPU."""
