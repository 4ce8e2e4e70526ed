"""What `safedist run` adds to torchrun's agent."""
