"""The result types, their JSON, and what is derived from a result, such as its freeze step."""
