"""What is lost on the way out: casting a tuned model, and merging an adapter into it."""
