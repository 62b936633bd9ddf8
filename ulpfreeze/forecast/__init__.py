"""The shares over a whole schedule, from samples of a few checkpoints.

samples -> a model of each tensor's steps (`motion`) -> its share at any rate (`response`) -> a
summary of each tensor, and their sum (`summary`) -> freeze steps (`timing`) -> `assemble`.
"""
