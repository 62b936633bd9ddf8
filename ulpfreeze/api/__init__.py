"""The entry points: `predict`, `preflight`, `audit` and `trial`."""
