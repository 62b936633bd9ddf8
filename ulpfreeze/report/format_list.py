"""The table of formats."""

from __future__ import annotations

from ulpfreeze.formats import FORMATS
from ulpfreeze.report.terminal import console, table

_MORE = """
m1 to m23    float32's exponent with that many mantissa bits
eXmY         any other IEEE-style format: 2 to 11 exponent bits, 1 to 52 mantissa bits
F:scaled     with a power-of-two scale for each tensor, as in e4m3:scaled
F:saturate   overflow gives the largest value; F:nan and F:inf choose those instead
F:nosub      without subnormals

A block format's limits are an element's, before its block's scale.
torch's and ml_dtypes' names are aliases, and case does not matter."""


def show_formats() -> None:
    header = ("format", "overflow", "bits", "exponent", "mantissa", "largest", "smallest", "block")
    rows = (
        (
            f.name,
            f.overflow,
            f"{f.bits:g}",
            str(f.exponent_bits),
            str(f.mantissa_bits),
            f"{f.largest:.5g}" if f.largest < 1e5 else f"{f.largest:.2g}",
            f"{f.smallest:.3g}",
            str(f.block or "-"),
        )
        for f in FORMATS.values()
    )
    console().print(table(header, rows, left=2), _MORE, sep="\n")
