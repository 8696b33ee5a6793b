"""The private names of torch, so that a new release has few places to break."""
