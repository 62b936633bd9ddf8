import math
import os
import subprocess
import sys
import tarfile
import time
from functools import partial
from pathlib import Path

import pytest

from papers import page
from validation import results, studies
from validation.__main__ import _run_in_rounds, main
from validation.context import Context
from validation.jobs import Later, Outcome, OutOfTime, run_jobs
from validation.speed import peers
from validation.speed.device import resident_peers

ROOT = Path(__file__).parents[2]


def fail(error):
    raise error


def test_jobs_run_in_order_and_a_failure_does_not_stop_the_others(capsys):
    done = []

    def job(name, *later):
        return lambda: done.append(name) or later

    plan = {
        "a": [job("a", job("a0", job("a00")), partial(fail, ZeroDivisionError()), job("a2"))],
        "b": [job("b", partial(fail, OutOfTime()))],
        "c": [job("c")],
    }
    outcomes = run_jobs(plan, 0, math.inf)
    assert done == ["a", "a0", "a00", "a2", "b", "c"]
    assert list(outcomes.values()) == [Outcome.FAILED, Outcome.STOPPED, Outcome.DONE]
    assert "ZeroDivisionError" in capsys.readouterr().err
    assert run_jobs({"late": [job("late")]}, 0, time.time()) == {"late": Outcome.STOPPED}
    assert "late" not in done


@pytest.mark.slow
def test_a_process_that_dies_does_not_stop_the_others(tmp_path):
    plan = {"dies": [partial(os._exit, 1)], "lives": [(tmp_path / "made").touch]}
    assert run_jobs(plan, 1, math.inf) == {"dies": Outcome.FAILED, "lives": Outcome.DONE}
    assert (tmp_path / "made").exists()


def test_by_default_only_the_studies_that_have_the_scale_run(tmp_path, monkeypatch, capsys):
    body = "def run(c):\n    c.summarize({{'x': c.pick(smoke=1, cpu=2, full={})}})\n"
    (tmp_path / "made_a.py").write_text(body.format(None))
    (tmp_path / "made_b.py").write_text(body.format(3))
    monkeypatch.setattr(studies, "__path__", [str(tmp_path)])
    assert main(["--scale", "full", "--out", str(tmp_path)]) == 0
    assert capsys.readouterr().out == "made_b: x: 3\n"
    assert main(["made_a", "--scale", "full", "--out", str(tmp_path)]) == 2
    for name in studies.names():
        del sys.modules[f"validation.studies.{name}"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--scale", "gpu", "--device", "cpu"], "add --rehearse"),
        (["--rehearse"], "is for --scale gpu"),
        (["--scale", "gpu", "--rehearse", "--out", str(results.RESULTS)], "replace real results"),
        (["--minutes", "0"], "must be positive"),
    ],
)
def test_bad_options_are_named(arguments, cause, capsys):
    assert main(arguments) == 2
    assert cause in capsys.readouterr().err


# Runs the command with the optional libraries blocked. With STOP set, the deadline passes after the
# first training step of each run.
COMMAND = """
import os, sys
sys.modules.update(dict.fromkeys(["transformers", "tokenizers", "ml_dtypes", "gfloat", "torchao"]))
from validation import context
if os.environ["STOP"]:
    resume = context.Resume
    context.Resume = lambda folder, key, deadline: resume(folder, key, 0)
if __name__ == "__main__":
    from validation.__main__ import main
    sys.exit(main())
"""


@pytest.mark.slow
def test_the_gpu_scale_rehearses_with_a_stop_and_a_resume(tmp_path):
    pytest.importorskip("triton")
    (tmp_path / "command.py").write_text(COMMAND)

    def command(stop):
        options = ["--scale", "gpu", "--rehearse", "--minutes", "8", "--jobs", "2"]
        return subprocess.run(
            [sys.executable, "command.py", *options, "--out", "out", "--pack", "gpu.tar.gz"],
            env={**os.environ, "PYTHONPATH": str(ROOT), "STOP": stop},
            cwd=tmp_path,
            capture_output=True,
            text=True,
        )

    first = command(stop="yes")
    assert first.returncode == Outcome.STOPPED, first.stderr
    stopped = {path.parent.parent.name for path in tmp_path.glob("out/gpu/*/*.resume/state.pt")}
    assert stopped == set(list(studies.ON_GPU)[4:])
    second = command(stop="")
    assert second.returncode == 0, second.stderr
    assert "kernel_bits: bits: already saved" in second.stderr
    assert not list(tmp_path.glob("out/gpu/*/*.resume"))

    with tarfile.open(tmp_path / "gpu.tar.gz") as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)
        archive.extractall(tmp_path / "results")
    gpu = tmp_path / "results/gpu"
    assert {path.name for path in gpu.iterdir()} == set(studies.ON_GPU)
    assert "triton" in results.load(gpu / "kernel_bits/bits.json")["result"]
    predicted = results.load(gpu / "gpt2/predicted-steps=4.json")["result"]
    assert predicted["arithmetic"] == "bfloat16 autocast"
    assert len(predicted["predicted"]["projected"]["e5m2"]["unchanged_share"]["values"]) == 4
    text = page.files(tmp_path / "results")["README.md"]
    assert text.count(", at gpu scale\n") == 5
    assert "Not finished" not in text

    # Every part's first result came before any further run.
    started = {
        f"{p.parent.name}/{p.stem}": results.load(p)["started"] for p in gpu.glob("*/*.json")
    }
    timed = ["speed/cpu-resident", "native_storage/cpu-fix-Muon", "watching/cpu-script"]
    assert sorted(timed, key=started.get) == timed
    assert started[timed[-1]] < min(
        started["speed/cpu-resident-peers"], started["kernel_bits/bits"]
    )
    first = ["paper_gpt/measured-seed=0-bf16-native", "gpt2/measured-steps=2-e5m2-stochastic"]
    first += ["gaf_freeze/short-tau=0.97-seed=0-bf16", "gaf_label_noise/noise=0.4-tau=0.92-seed=0"]
    assert max(map(started.get, first)) < started["paper_gpt/measured-seed=0-bf16"]
    script = results.load(gpu / "watching/cpu-script.json")["result"]
    assert script["alone"]["last_loss"] == script["watched"]["last_loss"]
    assert 0 < script["delivered_progress"] < 1

    # The first results alone make a write-up.
    for pattern in ("gaf_freeze/tau*", "gpt2/measured-steps=4*"):
        for path in gpu.glob(pattern):
            path.unlink()
    assert "Not finished" not in page.files(tmp_path / "results")["README.md"]


def test_outdated_runs_are_repeated_last_and_follow_their_prediction(tmp_path, monkeypatch):
    done = []

    def study(context):
        def run(context, name):
            context.run(name, lambda: done.append(name) or time.sleep(0.002) or {}, config=1)

        run(context, "predicted")
        return [Later(partial(run, context.after("predicted"), name)) for name in runs]

    def command(code):
        done.clear()
        context = Context("made", "gpu", "cpu", None, tmp_path, code=code)
        assert _run_in_rounds([], [context], 0, math.inf, False, True) == {"made": Outcome.DONE}
        return done

    monkeypatch.setattr(studies, "start", lambda context, named: study(context))
    runs = ["real"]
    assert command("old") == ["predicted", "real"]
    assert command("old") == []
    runs.append("missing")
    assert command("new") == ["missing", "predicted", "real", "missing"]
    assert command("new") == []


def test_a_peer_that_miscounts_or_fails_is_named_and_the_others_are_timed(monkeypatch):
    broken = {"wrong": lambda *_: 0, "raises": lambda *_: fail(RuntimeError("no compiler\nmore"))}
    monkeypatch.setattr(peers, "compiled", lambda: broken)
    result = resident_peers(4096, 1, "cpu", compile_too=True)
    assert list(result["seconds"]) == ["copy", "torch casts"]
    assert result["not timed"]["raises"] == "no compiler"
    assert "counts 0 frozen" in result["not timed"]["wrong"]
