"""The shares over a whole schedule, from samples of a few checkpoints.

samples -> a model of each tensor's steps (`motion`) -> its share at any rate, and the sum over
the tensors (`summary`) -> freeze steps (`timing`) -> `assemble`.
"""
