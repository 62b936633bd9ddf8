"""The result types, their JSON, and the rule for the freeze step."""
