"""Following a run as it trains: optimizer hooks and recordings."""
