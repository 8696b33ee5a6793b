"""The private names of torch and transformers, so that a new release has few places to break."""
