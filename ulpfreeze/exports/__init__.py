"""Casting a fine-tuned model or a merged adapter to low precision, and measuring what is lost."""
