"""Many ranks: sharded live runs, and a prediction divided by torchrun. See docs/distributed.md."""
