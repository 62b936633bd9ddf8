"""Check the derivations, and write the page of formulas if all of them hold."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from theory import TOPICS, page
from theory.proof import Derivation, Formula


def failures(derivation: Derivation) -> list[str]:
    """Return a message for each claim of the derivation that SymPy cannot prove."""
    try:
        failed = [claim for claim in derivation.claims if not claim.holds()]
    except (ValueError, TypeError, NotImplementedError) as error:
        return [f"SymPy could not finish: {error!r}"]
    messages = []
    for claim in failed:
        if isinstance(claim, Formula):
            messages.append(f"{claim.name}: derived {claim.derived}, but stated {claim.stated}")
        else:
            messages.append(f"not proved: {claim.name}")
    return messages


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m theory", description=__doc__)
    parser.add_argument(
        "topics", nargs="*", help=f"check only these, and write nothing: {', '.join(TOPICS)}"
    )
    parser.add_argument("--output", type=Path, default=page.PATH, help="where to write the page")
    arguments = parser.parse_args(argv)
    if unknown := [topic for topic in arguments.topics if topic not in TOPICS]:
        parser.error(f"unknown topic {unknown[0]!r}: choose from {', '.join(TOPICS)}")

    failed = False
    for topic in arguments.topics or TOPICS:
        for derivation in TOPICS[topic]:
            if problems := failures(derivation):
                failed = True
                print(f"FAILED  {derivation.title}", *problems, sep="\n  ", file=sys.stderr)
            else:
                print(f"holds   {derivation.title} ({len(derivation.claims)})")
    if failed:
        return 1
    if not arguments.topics:
        try:
            arguments.output.write_text(page.render(), "utf-8", newline="\n")
        except OSError as error:
            parser.error(f"cannot write {arguments.output}: {error.strerror}; set --output")
        print(f"wrote {arguments.output}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
