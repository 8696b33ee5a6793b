"""Quick lower bounds, which rule out spaces and options before a solver sees them."""
