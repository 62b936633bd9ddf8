"""The one exception that bad input raises."""


class InputError(ValueError):
    """Bad input. The message names the file or argument, the cause and the remedy."""
