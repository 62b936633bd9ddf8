"""Rebuild README.md and figures/ from the stored results."""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

from papers import page
from ulpfreeze.errors import InputError
from ulpfreeze.support.files import write_atomically

HERE = Path(__file__).resolve().parent


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m papers", description=__doc__)
    parser.add_argument("--results", type=Path, default=HERE / "results", metavar="DIR")
    parser.add_argument("--out", type=Path, default=HERE, metavar="DIR")
    args = parser.parse_args(argv)
    try:
        for name, content in page.files(args.results).items():
            (args.out / name).parent.mkdir(parents=True, exist_ok=True)
            write_atomically(args.out / name, content)
            print(args.out / name)
    except (InputError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    return 0


if __name__ == "__main__":
    sys.exit(main())
