"""The command line: arguments only. Whatever is slow to import waits for its command."""

from __future__ import annotations

import os
import sys


def main() -> None:
    from ulpfreeze.cli.commands import app
    from ulpfreeze.errors import InputError

    try:
        app(prog_name="ulpfreeze")
    except InputError as error:
        from ulpfreeze.report.words import printable

        print(f"ulpfreeze: {printable(str(error))}", file=sys.stderr)
        sys.exit(2)
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
