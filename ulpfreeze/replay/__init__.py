"""Counting frozen weights: the replay of an fp32 run, and the audit of a low-precision run."""
