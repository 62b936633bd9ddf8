"""The exception that bad input raises, and helpers for quoting users' text in messages."""

from collections.abc import Iterable


class InputError(ValueError):
    """Raised for bad input: an invalid argument, or a file that cannot be used.

    It is a `ValueError`. The message names the file or argument, the cause and the fix.
    """


def abbreviate_names(names: Iterable[object], limit: int = 3) -> str:
    """Join the first `limit` names with commas, and say how many more there are."""
    texts = [str(name) for name in names]
    rest = f" and {len(texts) - limit:,} more" if len(texts) > limit else ""
    return ", ".join(texts[:limit]) + rest


def printable(text: str) -> str:
    """Escape the control characters in users' text, so that a terminal does not act on them."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
