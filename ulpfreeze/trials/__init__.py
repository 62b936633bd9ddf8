"""Short paired runs, which forecast what short weights cost in loss."""
