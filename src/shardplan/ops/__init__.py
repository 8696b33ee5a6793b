"""Work on single ops: infer their layouts, give them rules, and check a rule by running it."""
