"""The plain torch back end (`eager`), and the code that it shares with the Triton back end.

A segment is split into tasks of equal width. A lane is one element of a task, and may be padding.
"""
