"""What a sequence remembers, for each kind of layer, and the prefix cache."""
