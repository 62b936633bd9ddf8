"""Optimizers: low-precision storage, Gradient Agreement Filtering, zero-order."""
