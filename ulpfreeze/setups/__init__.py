"""Finds out what a trainer will do with the weights, from its config or from live objects."""
