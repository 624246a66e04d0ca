"""Find a checkpoint, and say where each tensor's bytes are. Nothing here writes to one."""
