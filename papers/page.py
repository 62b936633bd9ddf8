"""The write-up: the table of claims, then each study's section."""

from __future__ import annotations

import io
import re
import textwrap
from collections import defaultdict
from pathlib import Path

import matplotlib.style

from papers import studies
from papers.claims import PAPERS, Claim
from papers.section import Finding, Picture, table
from papers.stored import Stored, Unfinished
from ulpfreeze.errors import InputError

SCALES = ("cpu", "gpu", "full")
LinkedFinding = tuple[Finding, str]  # a finding, and a Markdown link to its section

INTRODUCTION = """\
# The papers, reproduced

`python -m papers` writes this page and its figures from the runs in [results/](results): edit the \
code in this folder, not the page. [Contributing](../docs/contributing.md#running-the-studies) \
says how to repeat the runs, and [Definitions](../docs/definitions.md#terms) explains the terms.

Only the papers' abstracts and the authors' code were available. **[2nd]** marks a claim taken \
from a third party's notes on a paper, not read in the paper itself. `3 (1 to 9)` is a median with \
its range over seeds. Each verdict is computed from the results by the test beside it. Most claims \
state no tolerance, so this project chose the tests. A verdict applies only to the scale that was \
run."""


def files(results: Path) -> dict[str, str | bytes]:
    """Return the contents of the page and of its figures, by path. Nothing is written here."""
    if not any(any((results / scale).glob("*/*.json")) for scale in SCALES):
        raise InputError(f"{results} holds no results: run `python -m validation --scale cpu`")
    figures: dict[str, str | bytes] = {}
    findings: dict[str, list[LinkedFinding]] = defaultdict(list)
    body, run_at_full_scale = [], []
    with matplotlib.style.context("default"):  # not the user's matplotlibrc
        for name, module in studies.modules().items():
            found = [s for scale in SCALES if (s := Stored(results / scale / name)).records]
            if not found:
                body += [f"## {module.TITLE}", "Not run."]
            for stored in found:
                title = module.TITLE
                if stored.scale != "cpu":
                    title += f", at {stored.scale} scale"
                try:
                    section = module.section(stored)
                except Unfinished as missing:
                    body += [f"## {title}", f"Not finished: {missing}"]
                    continue
                if stored.scale == "full":
                    run_at_full_scale.append(name)
                for finding in section.findings:
                    findings[finding.claim].append((finding, f"[{stored.scale}]({_anchor(title)})"))
                body.append(f"## {title}")
                body += [_markdown(block, stored.scale, figures) for block in section.blocks]
                body.append(_provenance(stored))
    full = (
        f"The `full` scale has been run for {', '.join(run_at_full_scale)}, and for no other study."
        if run_at_full_scale
        else "**The `full` scale, with the papers' longest runs and their data, has not been run.**"
    )
    parts = [INTRODUCTION, full, "## The claims"]
    for paper, claims in PAPERS.items():
        rows = [row for key, claim in claims.items() for row in _rows(claim, findings[key])]
        header = ["Published", "Measured here", "Scale", "Test", "Verdict"]
        parts += [f"### {paper}", table(header, rows)]
    return figures | {"README.md": "\n\n".join(map(_wrapped, parts + body)) + "\n"}


def _rows(claim: Claim, findings: list[LinkedFinding]) -> list[list[str]]:
    published = f"{claim.text} **[2nd]**" if claim.second_hand else claim.text
    rows = [
        ["" if i else published, f.measured, f"{link}: {f.setting}", f.test, f.verdict]
        for i, (f, link) in enumerate(findings)
    ]
    return rows or [[published, "", "", "", "not tested"]]


def _markdown(block: str | Picture, scale: str, figures: dict[str, str | bytes]) -> str:
    """Return a block as Markdown. A picture's PNG file is added to `figures`."""
    if isinstance(block, str):
        return block
    path, image = f"figures/{scale}/{block.name}.png", io.BytesIO()
    block.figure.savefig(image, format="png", dpi=110, metadata={"Software": None})
    figures[path] = image.getvalue()
    return f"![{block.caption}]({path})"


def _provenance(stored: Stored) -> str:
    runs = [record for record in stored.records.values() if "hardware" in record]
    machines = {
        f"{r['hardware']['cpu' if r['hardware']['device'] == 'cpu' else 'device']}, "
        f"torch {r['versions']['torch']}"
        for r in runs
    }
    data = sorted({r["data"]["name"] for r in runs if r.get("data")})
    on_gpu = any(r["hardware"]["device"] != "cpu" for r in runs)
    command = f"python -m validation {stored.folder.name} --scale {stored.scale}"
    if on_gpu and stored.scale != "gpu":
        command += " --device cuda"
    if data:
        command += " --data DIR"
    text = f"From `{command}`"
    if machines:
        text += f", on {'; '.join(sorted(machines))}"
    text += "."
    kinds = sorted({r["result"]["arithmetic"] for r in runs if "arithmetic" in r["result"]})
    if kinds:
        text += f" Arithmetic: {'; '.join(kinds)}."
    if data:
        text += f" Data: {'; '.join(data)}."
    return text


def _anchor(title: str) -> str:
    return "#" + re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-")


def _wrapped(block: str) -> str:
    if block.startswith(("|", "!", "- ", "```")):
        return block
    wrapper = textwrap.TextWrapper(100, break_long_words=False, break_on_hyphens=False)
    return "\n\n".join(map(wrapper.fill, block.split("\n\n")))
