"""Learning rate schedules: the named kinds, those of lr schedulers, and exported logs."""
