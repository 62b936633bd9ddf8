"""The demo: a small GPT's freeze is predicted from an fp32 run, and then measured in bf16."""
