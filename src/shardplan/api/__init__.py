"""What the commands do, as plain functions: plan, check and size."""
