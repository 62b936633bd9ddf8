"""A small character GPT: its freeze predicted from fp32, then measured."""
