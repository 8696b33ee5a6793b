"""Process groups, collectives, and the ways in which ranks agree."""
