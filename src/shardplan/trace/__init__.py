"""From a config or a module to a graph."""
