"""The write-up and its figures, drawn from the stored results: `python -m papers`."""
