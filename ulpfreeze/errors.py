"""The one exception that bad input raises, and users' names within messages."""

from collections.abc import Iterable


class InputError(ValueError):
    """Bad input. The message names the file or argument, the cause and the remedy."""


def abbreviate_names(names: Iterable[object], most: int = 3) -> str:
    """The first few names, and how many more there are."""
    texts = [str(name) for name in names]
    rest = f" and {len(texts) - most:,} more" if len(texts) > most else ""
    return ", ".join(texts[:most]) + rest


def printable(text: str) -> str:
    """Users' text with control characters spelled out, so that it cannot steer a terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
