"""Several processes: shards, collectives, and work divided by torchrun."""
