"""What `run` says of masters, casts, warm-ups and thin evidence."""

import pytest

from tests.watch.helpers import LOOP, run

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("flags", "stored", "master"),
    [
        (["--dtype", "float32"], "fp32", True),
        (["--outer-master"], "bf16", True),
        (["--optimizer", "master"], "bf16", True),
        (["--optimizer", "kahan"], "bf16", False),
    ],
    ids=str,
)
def test_a_run_that_keeps_its_updates_passes_the_gate(flags, stored, master, tmp_path):
    done = run(tmp_path, [*LOOP, *flags], "--fail-on", "minor", "--report", "page.html")
    setup = done.result.setup
    assert (done.code, setup.stored, setup.master_weights, setup.harm) == (
        0,
        stored,
        master,
        "none",
    )
    assert "Nothing to change" in (tmp_path / "page.html").read_text()


def test_float32_weights_that_are_rounded_after_each_step_are_no_master(tmp_path):
    done = run(tmp_path, [*LOOP, "--dtype", "float32", "--round-after"], "--fail-on", "severe")
    assert (done.code, done.result.setup.stored, done.result.setup.master_weights) == (
        1,
        "bf16",
        False,
    )


def test_a_model_that_is_cast_later_is_noticed(tmp_path):
    flags = "--dtype", "float32", "--optimizer", "nearest", "--cast-at", 50, "--steps", 150
    done = run(tmp_path, [*LOOP, *flags])
    assert "cast from float32 to bfloat16 before step 51" in " ".join(done.result.notes)
    assert done.result["bf16"].harm != "none"
    assert done.result["bf16"].delivered_progress == pytest.approx(done.truth["progress"], abs=0.05)


def test_a_warm_up_is_no_false_alarm(tmp_path):
    command = [*LOOP, "--lr", 3e-3, "--warmup", 2000, "--steps", 4000]
    early = run(tmp_path, command, "--stop-after", 40, "--steps", 4000).result["bf16"]
    assert early.progress[0] < 0.7 and early.delivered_progress > 0.95

    unknown = run(tmp_path, [*command, "--by-hand"], "--stop-after", 40, "--fail-on", "severe")
    assert (unknown.code, unknown.result["bf16"].harm) == (1, "undetermined")
    assert "still rising" in unknown.said and "give --steps" in unknown.said


def test_thin_evidence_is_no_verdict(tmp_path):
    done = run(tmp_path, [*LOOP, "--optimizer", "kahan"], "--stop-after", 1, "--fail-on", "severe")
    result = done.result["bf16"]
    assert (done.code, result.harm, result.delivered_progress) == (1, "undetermined", None)
    assert "changed too little" in done.said
    assert "no freeze" not in done.said and "freezes at" not in done.said


def test_updates_of_an_unseen_size_give_no_figure(tmp_path):
    done = run(tmp_path, [*LOOP, "--optimizer", "Adafactor", "--lr", 1e-2])
    assert done.truth["progress"] < 0.5
    assert (done.result["bf16"].harm, done.result["bf16"].delivered_progress) == (
        "undetermined",
        None,
    )
