import json
import os
import re
import subprocess
import sys

import numpy as np
import pytest
from safetensors.numpy import save_file

from tests.helpers import decaying_walk
from ulpfreeze import InputError, Prediction, __version__, predict, quantize
from ulpfreeze.cli import main
from ulpfreeze.formats import FORMATS

HOSTILE = "[bold]gain\x1b[2J:smile:"


@pytest.fixture
def cli(monkeypatch, capsys):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["ulpfreeze", *map(str, arguments)])
        with pytest.raises(SystemExit) as stopped:
            main()
        return stopped.value.code or 0, *capsys.readouterr()

    return run


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "run").mkdir()
    for step, w in enumerate(decaying_walk(12)):
        norm_weight = np.full(4, 1 + step * 1e-4, np.float32)
        save_file({"w": w, HOSTILE: norm_weight}, tmp_path / "run" / f"step_{step}.safetensors")
    return tmp_path / "run"


def test_json_flag_prints_only_to_dict(cli, folder):
    code, out, _ = cli("predict", folder, "--format", "bf16", "--format", "E5M2", "--json")
    assert (code, json.loads(out)) == (0, predict(folder, ["bf16", "e5m2"]).to_dict())
    assert "NaN" not in out


def test_the_headline_comes_first_and_tensor_names_are_escaped(cli, folder, tmp_path):
    _, out, _ = cli("predict", folder, "--plot", tmp_path / "plot.png")
    step = predict(folder)["bf16"].freeze_step
    assert re.match(rf"bf16: .* gets through; .*harm.*; freezes at step {step} of 12", out)
    assert "worst tensors" not in out and "worst tensors" in cli("predict", folder, "--verbose")[1]
    assert "[bold]gain\\x1b[2J:smile:" in out
    assert "\x1b" not in out
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_fail_on_freeze(cli, folder):
    assert cli("predict", folder, "--fail-on-freeze")[0] == 1
    assert cli("predict", folder, "--fail-on-freeze", "-f", "m20")[0] == 0


@pytest.mark.parametrize(("fmt", "codes"), [("m20", [0, 0]), ("bf16", [1, 0]), ("e5m2", [1, 1])])
def test_fail_on_harm(cli, folder, fmt, codes, monkeypatch):
    if fmt == "bf16":  # no estimate for a random walk is sure enough to be minor
        monkeypatch.setattr("ulpfreeze.advice.harm.judge", lambda *_: "minor")
    flag_sets = (["--fail-on", level, "--json"] for level in ("minor", "severe"))
    assert [cli("predict", folder, "-f", fmt, *flags)[0] for flags in flag_sets] == codes


def test_formats_and_version(cli):
    assert all(name in cli("formats")[1] for name in FORMATS)
    assert cli("--version")[:2] == (0, f"ulpfreeze {__version__}\n")


def test_help_shows_each_commands_whole_summary(cli):
    assert "..." not in cli("--help")[1].partition("Commands:")[2]


CORRUPTIONS = {
    "truncated": (lambda p: p.write_bytes(p.read_bytes()[:-9]), "step_5"),
    "lfs": (lambda p: p.write_text("version https://git-lfs.github.com/spec/v1\noid x\n"), "LFS"),
    "shape": (lambda p: save_file({"w": np.ones(3, "f"), HOSTILE: np.ones(4, "f")}, p), "shape"),
    "nan": (
        lambda p: save_file({"w": np.full(2000, np.nan, "f"), HOSTILE: np.ones(4, "f")}, p),
        "NaN",
    ),
}


@pytest.mark.parametrize("kind", CORRUPTIONS)
def test_a_corrupt_file_gives_one_error_line_that_names_it(cli, folder, kind):
    damage, cause = CORRUPTIONS[kind]
    damage(folder / "step_5.safetensors")
    code, out, error = cli("predict", folder, "--json")
    assert (code, out, error.count("\n")) == (2, "", 1)
    assert "step_5.safetensors" in error
    assert cause in error


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--format", "bfloat61"], "did you mean 'bfloat16'"),
        (["--method", "best"], "projected or carried"),
        (["--rounding", "up"], "nearest, stochastic, kahan"),
        (["--threshold", "nan"], "threshold"),
        (["--lr", "1e-3"], "add --steps"),
        (["--budget", "plenty"], "200MB"),
        (["--plot", "plot.txt"], ".png"),
        (["--csv", "nowhere/rows.csv"], "folder does not exist"),
    ],
)
def test_bad_flags(cli, folder, flags, message):
    code, out, error = cli("predict", folder, *flags)
    assert (code, out) == (2, "")
    assert message in error


def test_missing_and_empty_folders(cli, tmp_path):
    for path in (tmp_path / "missing", tmp_path):
        code, _, error = cli("predict", path)
        assert code == 2
        assert str(path) in error


def test_an_output_cannot_overwrite_an_input(cli, folder):
    target = folder / "step_3.safetensors"
    content = target.read_bytes()
    assert cli("predict", folder, "--report", target)[0] == 2
    assert target.read_bytes() == content


@pytest.mark.parametrize(("command", "heavy"), [("--help", "numpy"), ("predict", "torch")])
def test_slow_modules_are_not_imported_needlessly(folder, command, heavy):
    arguments = [sys.executable, "-X", "importtime", "-m", "ulpfreeze", command, os.fspath(folder)]
    done = subprocess.run(arguments, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "typer" in imported
    assert heavy not in imported


@pytest.mark.slow
def test_the_demo_predicts_a_real_run(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code, out, _ = cli("demo", "--json", "--steps", 100)
    summary = json.loads(out)
    assert (code, summary["steps"]) == (0, 100)
    assert abs(summary["predicted_freeze_step"] - summary["measured_freeze_step"]) <= 1
    assert 0 < summary["rmse"] < 0.01
    low, high = summary["forecast_loss_gap_interval"]
    assert low <= summary["measured_loss_gap"] <= high
    assert os.listdir() == ["ulpfreeze-demo.png"]


def test_an_internal_error_exits_with_3_and_not_1(cli, folder, monkeypatch):
    monkeypatch.setattr("ulpfreeze.checkpoints.run._read", lambda *_: 1 / 0)
    code, _, message = cli("predict", folder, "--fail-on-freeze")
    assert code == 3 and "ZeroDivisionError" in message


def test_a_format_that_differs_from_torchs_or_nvidias_names_the_matching_variant(cli, folder):
    assert "nvfp4:scaled" in cli("predict", folder, "-f", "nvfp4")[1]
    assert all(name in cli("formats")[1] for name in ("e4m3:saturate", "nvfp4:scaled"))
    values = np.float32([470, -1e6, 448])
    assert np.isnan(quantize(values, "e4m3")[:2]).all()
    assert quantize(values, "e4m3:saturate").tolist() == [448, -448, 448]


@pytest.mark.parametrize("curve", ["steps", "frozen_share", "w/frozen_share", "w/idle_share"])
def test_a_result_whose_curves_differ_in_length_is_refused(folder, tmp_path, curve):
    saved = predict(folder).to_dict()
    tensor, _, key = curve.rpartition("/")
    result = saved["formats"]["bf16"]
    (result["tensors"][tensor] if tensor else result)[key].pop()
    (tmp_path / "r.json").write_text(json.dumps(saved))
    with pytest.raises(InputError, match=r"values for \d+ steps"):
        Prediction.load(tmp_path / "r.json")


def test_a_stalled_average_fails_a_gate_that_the_weights_pass(cli, tmp_path):
    weights = np.random.default_rng(0).normal(0, 0.02, (64, 64)).astype(np.float32)
    save_file({"weight": weights}, file := tmp_path / "model.safetensors")
    flags = ["preflight", file, "--lr", "1e-4", "--steps", "500", "--master", "--fail-on", "severe"]
    assert cli(*flags)[0] == 0
    code, out, _ = cli(*flags, "--ema-decay", "0.9999")
    assert code == 1 and "ulpfreeze.optim.ema(0.9999)" in out and "Nothing to change" not in out
