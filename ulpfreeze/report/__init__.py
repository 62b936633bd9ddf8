"""Results as terminal text, tables, plots and HTML. What they conclude comes from `results`."""
