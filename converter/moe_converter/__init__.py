"""Write a Triton model repository for a checkpoint: `moe-convert`."""
