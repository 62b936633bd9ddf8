"""Trials: pairs of proxy runs that forecast how much low-precision weights raise the loss."""
