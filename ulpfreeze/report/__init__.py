"""Results as a table, a plot or a page."""
