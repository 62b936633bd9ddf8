"""Forecasts the frozen share over a whole schedule, from samples of a few checkpoints.

`from_weights` and `from_checkpoints` both take a `RunSpec`, and go the same way:

1. `samples` draws a few thousand weights of each tensor.
2. `pools` merges the samples of tensors that are alike, if the model has many.
3. `chooser` gives each tensor or pool an `UpdateModel`, from the best `evidence` that there is.
4. `summary` rounds the modelled updates at the steps of the `timeline`, and sums over tensors.
5. `timing` finds the freeze step and its interval, and `assemble` builds the result.
"""
