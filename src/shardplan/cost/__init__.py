"""What ops, collectives and whole steps cost on a declared cluster."""
