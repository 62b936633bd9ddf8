"""`RunSpec`: the one description of a run that a forecast is made from."""
