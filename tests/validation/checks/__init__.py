"""Checks of each study's smoke results. Each check gets the results by the names of their runs.

Results are saved to 7 digits, and curves to 4 decimals. No check depends on how long anything took.
"""
