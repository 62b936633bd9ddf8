"""Running on several processes: shards, collectives, and work divided under torchrun."""
