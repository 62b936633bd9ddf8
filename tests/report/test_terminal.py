"""The default text fits one screen, and leads with the harm."""

import re

import numpy as np
import pytest

from tests.report.helpers import KINDS, built, hostile, replayed
from ulpfreeze import Schedule, preflight
from ulpfreeze.report.page import as_page


def assert_fits(prediction):
    lines = str(prediction).splitlines()
    assert len(lines) <= 28  # with the command and the next prompt
    assert max(map(len, lines)) <= 100
    assert re.match(r"[^:]+: ((no|minor|severe) harm \(estimated\)|harm undetermined); ", lines[0])


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_result_fits(kind, tmp_path):
    assert_fits(KINDS[kind](tmp_path))


@pytest.mark.parametrize("formats", [1, 2, 3, 4, 23])
def test_many_formats_tensors_and_notes_fit(formats):
    prediction = built(100, 300, formats)
    prediction.notes = [f"{i} {'words ' * 30}" for i in range(20)]
    assert_fits(prediction)
    hidden = 20 - str(prediction).count("Note:") + ("This models" not in str(prediction))
    assert f"and {hidden} more notes" in str(prediction)
    assert prediction.to_text(verbose=True).count("Note:") == 20


def test_users_text_cannot_steer_the_terminal():
    assert not {"\x1b", "\u202e"} & set(str(hostile()) + hostile().to_text(verbose=True))


def test_tiny_gains_do_not_hide_the_large_tensors():
    rng = np.random.default_rng(0)
    weights = {f"layers.{i}.norm.weight": np.ones(8) for i in range(9)}
    weights["layers.0.mlp.up.weight"] = rng.normal(0, 0.1, (300, 300))
    first, action, *rest = str(preflight(weights, Schedule(1e-5, 500))).splitlines()
    assert re.fullmatch(
        r"bf16: severe harm .*; \d% of the progress; freezes at step 1 of 500.", first
    )
    assert action.startswith("To do: use ulpfreeze's AdamW") and "ulpfreeze.optim.AdamW(" in rest[1]
    assert [line.split()[:3] for line in rest if line.startswith(("MLP", "norms"))] == [
        ["MLP", "1", "90,000"],
        ["norms", "9", "72"],
    ]


def test_a_harmless_freeze_is_green_and_needs_nothing():
    prediction = preflight({"w": np.full((64, 64), 0.01)}, Schedule(1e-2, 1000), "fp16")
    assert prediction["fp16"].freeze_step is not None
    assert str(prediction).splitlines()[1].startswith("Nothing to change.")
    assert 'class="verdict good"' in as_page(prediction)
    assert 'class="verdict bad"' in as_page(replayed(formats=["e5m2"]))
