"""What a model computes, as plain data. Nothing here imports torch."""
