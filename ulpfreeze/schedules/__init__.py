"""Learning-rate schedules: the named kinds, schedulers' curves, and lr logs."""
