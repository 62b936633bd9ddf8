"""The default text fits one screen, starts with what gets through, and explains its terms."""

import re

import numpy as np
import pytest

from tests.report.helpers import KINDS, built, hostile, replayed
from ulpfreeze import Prediction, Schedule, preflight
from ulpfreeze.report import words
from ulpfreeze.report.page import as_page
from ulpfreeze.results.prediction import Advice, Fix


def assert_fits(prediction):
    lines = str(prediction).splitlines()
    assert len(lines) <= 28  # with the command and the next prompt
    assert max(map(len, lines)) <= 100
    update = r"([\d.]+% of the update gets through[^;]*; )?"
    harm = r"((no|minor|severe) harm \(estimated\)|harm undetermined); "
    assert re.match(f"[^:]+: {update}{harm}", " ".join(lines))


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_result_fits(kind, tmp_path):
    assert_fits(KINDS[kind](tmp_path))


@pytest.mark.parametrize("formats", [1, 2, 3, 4, 23])
def test_many_formats_tensors_and_notes_fit(formats):
    prediction = built(100, 300, formats)
    prediction.notes = [f"{i} {'words ' * 30}" for i in range(20)]
    assert_fits(prediction)
    text = str(prediction)
    missing = [start for start in ("This assumes", "Harm: ", "Freeze: ") if start not in text]
    omitted = 20 - text.count("Note:") + len(missing)
    assert f"and {omitted} more notes" in text
    assert prediction.to_text(verbose=True).count("Note:") == 20


def test_control_characters_in_users_text_are_escaped():
    assert not {"\x1b", "\u202e"} & set(str(hostile()) + hostile().to_text(verbose=True))


def test_tiny_norm_weights_do_not_hide_the_large_tensors():
    rng = np.random.default_rng(0)
    weights = {f"layers.{i}.norm.weight": np.ones(8) for i in range(9)}
    weights["layers.0.mlp.up.weight"] = rng.normal(0, 0.1, (300, 300))
    first, second, action, *rest = str(preflight(weights, Schedule(1e-5, 500))).splitlines()
    assert re.fullmatch(
        r"bf16: \d% of the update gets through, so a learning rate of 1e-5 trains like \S+e-8 in "
        r"fp32; severe harm .*; freezes at step 1 of 500.",
        f"{first} {second}",
    )
    assert re.match("To do: if you keep no fp32 master weights, use stochastic", action)
    assert any("ulpfreeze.fix(optimizer)" in line for line in rest)
    assert [line.split()[:3] for line in rest if line.startswith(("MLP", "norms"))] == [
        ["MLP", "1", "90,000"],
        ["norms", "9", "72"],
    ]


def test_a_harmless_freeze_is_green_and_needs_no_fix():
    run = {"w": np.full((64, 64), 0.01)}, Schedule(1e-2, 1000), "fp16"
    with_lost_decay, prediction = preflight(*run), preflight(*run, weight_decay=0)
    assert "Nothing to change for the weights' updates." in str(with_lost_decay)
    assert prediction["fp16"].freeze_step is not None
    assert str(prediction).splitlines()[1].startswith("Nothing to change.")
    assert 'class="verdict good"' in as_page(prediction)
    assert 'class="verdict bad"' in as_page(replayed(formats=["e5m2"]))


def test_a_stall_that_several_formats_share_is_described_once():
    weights = {"w": np.full((64, 64), 0.01)}
    prediction = preflight(
        weights, Schedule(1e-5, 100), ["bf16", "fp16", "m5", "m6"], weight_decay=0.1
    )
    text = " ".join(str(prediction).split())
    assert text.count("Weight decay shrinks") == 1
    assert "It also affects fp16, m5, m6." in text


@pytest.mark.parametrize("kind", KINDS)
def test_a_loaded_result_prints_as_a_fresh_one_does(kind, tmp_path):
    prediction = KINDS[kind](tmp_path)
    prediction.save(tmp_path / "saved.json")
    loaded = Prediction.load(tmp_path / "saved.json")
    for verbose in (False, True):
        assert loaded.to_text(verbose) == prediction.to_text(verbose)


def text_with_a_fix(bytes_after, left_out):
    """Print a 7B model that takes 8 bytes per weight, with a fix that takes `bytes_after`."""
    prediction = replayed(formats=["e5m2"])
    prediction.parameters, prediction.left_out = 7_000_000_000, left_out
    fix = Fix(
        kind="master",
        description="master weights",
        bytes_per_parameter=6,
        total_bytes_per_parameter=bytes_after,
        delivered_progress=1,
        worst_tensor_progress=1,
        suffices=True,
        code="",
    )
    prediction["e5m2"].advice = Advice(
        recommended="master", fixes=[fix], current_bytes_per_parameter=8
    )
    return " ".join(str(prediction).split())


@pytest.mark.parametrize(
    ("bytes_after", "sentence"),
    [
        (8, r"This needs no extra memory\."),
        (16, r"This doubles the memory for the 7,000,000,000 weights [^.]* from 56 GB to 112 GB\."),
        (12, r"This raises the memory [^.]* from 56 GB to 84 GB\."),
        (6, r"This lowers the memory [^.]* from 56 GB to 42 GB\."),
    ],
)
def test_the_memory_of_a_fix_is_given_as_a_total(bytes_after, sentence):
    assert re.search(sentence, text_with_a_fix(bytes_after, {"head": "tied to embedding"}))


@pytest.mark.parametrize("reason", ["excluded", "not trained", "kept in fp32"])
def test_the_memory_is_given_per_weight_if_the_result_covers_only_part_of_the_model(reason):
    text = text_with_a_fix(16, {"other": reason})
    assert "from 8 to 16 bytes" in text and "GB" not in text


def test_a_size_that_rounds_up_to_1000_takes_the_next_unit():
    sizes = [0, 999, 999.6e6, 1.5e12]
    assert list(map(words.byte_size, sizes)) == ["0 bytes", "999 bytes", "1 GB", "1.5 TB"]
