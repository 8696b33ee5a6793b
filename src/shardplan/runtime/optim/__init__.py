"""Makes stock optimizers and gradient clipping right on sharded parameters."""
