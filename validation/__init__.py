"""Real training runs and speed benchmarks: `python -m validation`."""
