"""What a plan decides, and the per-rank program that carries it out."""
