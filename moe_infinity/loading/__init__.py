"""From a checkpoint to a running model: skeleton, inventory, plan, attach."""
