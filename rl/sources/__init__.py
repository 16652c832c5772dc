"""Where the episodes of a step come from."""
