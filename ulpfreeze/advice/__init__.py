"""What to change: the fixes for a freeze, each with its cost and its effect."""
