"""Says what a plan chose and why: for a terminal, as JSON, as a page and as a trace."""
