"""The steps of a run whose weight changes are measured: windows that grow rarer as it goes on."""

WINDOW_STEPS = 32
UNIFORM, SMALL = 512, 128  # the weights of each tensor that a window follows
DEAD_WEIGHT = 1e-10  # a smaller one is padding, or belongs to a unit that never trains
_MIN_PERIOD = 64


def next_window(start: int) -> int:
    """Return the first step of the window after the one that starts at `start`, counted from 1."""
    return start + max(_MIN_PERIOD, start // 2)


def is_in_window(step: int) -> bool:
    start = 1
    while next_window(start) <= step:
        start = next_window(start)
    return step < start + WINDOW_STEPS
