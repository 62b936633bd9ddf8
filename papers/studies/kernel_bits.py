"""The kernels on a GPU: their bits, and their speed."""

from __future__ import annotations

from papers.section import Section, table
from papers.stored import Record, Stored

ORDER = 20
TITLE = "The kernels"
CHECKS = ("nearest", "stochastic", "kahan", "counts")


def section(stored: Stored) -> Section:
    bits, speed = stored["bits"], stored.other_study("speed")
    blocks = [
        "Each back end is compared with the NumPy reference, on float32 values with random bits "
        "and on weights of a typical size. Each cell gives how many results differ, of how many.",
        table(
            ["Back end", "Formats", "Nearest", "Stochastic", "Kahan", "Frozen counts"],
            (
                [name, len(formats), *(_differing(formats, check) for check in CHECKS)]
                for name, formats in bits.items()
            ),
        ),
    ]
    for name in speed.names("*-resident*"):
        which = "Counters in torch, on" if name.endswith("peers") else "The replay of"
        blocks += [
            f"{which} one step of {speed[name]['weights']:,} float32 weights that are already on "
            "the device. The baseline is a copy that moves as many bytes as the replay reads. "
            "Times are medians, from `python -m validation speed --scale gpu`.",
            _times(speed[name]["seconds"]),
            *_not_timed(speed[name]),
        ]
    for name in (storage := stored.other_study("native_storage")).names("*"):
        if "copy" not in storage[name]["seconds"]:
            blocks += [
                f"Steps of `native_storage`'s part {name}.",
                _times(storage[name]["seconds"]),
            ]
            continue
        blocks += [
            "One AdamW step on GPT-2's 148 tensors. The baseline is a copy that moves as many "
            "bytes as a bf16 step.",
            _times(storage[name]["seconds"]),
            *_not_timed(storage[name]),
        ]
    for name in speed.names("*-record-gpt2"):
        run = speed[name]
        if "steps" in run:
            method = f"over whole runs of {run['steps']} steps, alternately with and without it"
        else:
            method = (
                "with the device synchronized before and after its hooks, so none of their time "
                "overlaps other work"
            )
        blocks.append(
            f"`record` adds {run['record_ms']:.1f} ms to GPT-2's step of {run['step_ms']:.0f} ms "
            f"on {run['tokens']:,} tokens, or {run['share']:.0%}. That was measured {method}."
        )
    for name in (watching := stored.other_study("watching")).names("*-script"):
        run = watching[name]
        blocks.append(
            f"`ulpfreeze run` adds {run['share']:.1%} to a script's step of "
            f"{run['alone']['step_ms']:.0f} ms, over {run['steps']} steps of GPT-2 in bf16. The "
            f"last loss is {run['alone']['last_loss']:.4f} alone, and "
            f"{run['watched']['last_loss']:.4f} under the command, which finds the harm "
            f"{run['harm']}."
        )
    return Section(blocks)


def _not_timed(result: Record) -> list[str]:
    return [f"Not timed: {name} ({why})." for name, why in result.get("not timed", {}).items()]


def _differing(formats: Record, check: str) -> str:
    compared, differing = map(
        sum, zip(*(checks[check] for checks in formats.values()), strict=True)
    )
    return f"{differing:,} of {compared:,}"


def _times(seconds: dict[str, float]) -> str:
    if "copy" not in seconds:
        return table(["", "Milliseconds"], ([k, f"{1e3 * t:,.2f}"] for k, t in seconds.items()))
    rows = (
        [name, f"{1e3 * time:,.2f}", f"{time / seconds['copy']:,.2f}"]
        for name, time in seconds.items()
    )
    return table(["", "Milliseconds", "Relative to the copy"], rows)
