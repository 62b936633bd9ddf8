"""The kernels on a GPU: their bits, and their speed."""

from __future__ import annotations

from papers.section import Section, table
from papers.stored import Record, Stored

ORDER = 20
TITLE = "The kernels"
CHECKS = ("nearest", "stochastic", "kahan", "counts")


def section(stored: Stored) -> Section:
    bits, speed = stored["bits"], stored.beside("speed")
    blocks = [
        "Each back end against the NumPy reference, on float32 values with any bits at all and on "
        "weights of a usual size. Each cell gives how many differ, of how many.",
        table(
            ["Back end", "Formats", "Nearest", "Stochastic", "Kahan", "Frozen counts"],
            (
                [name, len(formats), *(_differing(formats, check) for check in CHECKS)]
                for name, formats in bits.items()
            ),
        ),
    ]
    for name in speed.names("*-resident"):
        size = 4 * speed.record(name)["config"]["coordinates"]
        blocks += [
            f"The replay of one step of {size:,} float32 weights that are on the device. The copy "
            "moves as many bytes as a count reads. Times are medians, from "
            "`python -m validation speed --scale gpu`.",
            _times(speed[name]["seconds"]),
            *(f"Not timed: {cause}." for cause in speed[name]["not timed"].values()),
        ]
    for name in (storage := stored.beside("native_storage")).names("*"):
        blocks += [
            "One AdamW step on GPT-2's 148 tensors. The copy moves the bytes of a bf16 step.",
            _times(storage[name]["seconds"]),
        ]
    for run in map(speed.__getitem__, speed.names("*-record-gpt2")):
        if "steps" in run:
            method = f"over whole runs of {run['steps']} steps, with and without it in turns"
        else:
            method = (
                "with a wait for the device on each side of its hooks, so none of their time hides "
                "behind other work"
            )
        blocks.append(
            f"`record` adds {run['record_ms']:.1f} ms to GPT-2's step of {run['step_ms']:.0f} ms "
            f"on {run['tokens']:,} tokens, or {run['share']:.0%}. That is {method}."
        )
    return Section(blocks)


def _differing(formats: Record, check: str) -> str:
    compared, differing = map(
        sum, zip(*(checks[check] for checks in formats.values()), strict=True)
    )
    return f"{differing:,} of {compared:,}"


def _times(seconds: dict[str, float]) -> str:
    rows = (
        [name, f"{1e3 * time:,.2f}", f"{time / seconds['copy']:,.2f}"]
        for name, time in seconds.items()
    )
    return table(["", "Milliseconds", "Times the copy"], rows)
