"""Hand recipes: which are tried, how each becomes decisions, and how it is tuned."""
