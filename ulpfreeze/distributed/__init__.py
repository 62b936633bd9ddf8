"""Many ranks: sharded live runs, and one prediction divided by torchrun. See docs/distributed.md."""
