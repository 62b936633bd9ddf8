"""What a freeze costs, and what to change: the harm, and each fix's cost and effect."""
