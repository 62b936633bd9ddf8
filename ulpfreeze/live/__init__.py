"""Recording a run while it trains, through hooks on its optimizers."""
