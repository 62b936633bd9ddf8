"""`ulpfreeze run`: watching the optimizers of another program, and judging what they do.

The watched processes load `boot`, `worker` and what those import, which need only torch and NumPy.
They write samples into a folder. The command's own process reads those, and does all the rest.
"""
