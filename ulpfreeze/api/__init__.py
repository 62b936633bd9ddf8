"""The entry points: `predict`, `preflight` and `audit`."""
