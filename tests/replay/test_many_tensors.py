"""Thousands of small tensors, as a mixture of experts has."""

import json

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file
from typer.testing import CliRunner

from ulpfreeze import InputError, Prediction, predict
from ulpfreeze.cli.commands import app
from ulpfreeze.results.freeze import Curves

COUNT = 1500


@pytest.fixture(scope="module")
def run():
    rng = np.random.default_rng(0)
    sizes = np.geomspace(3e-4, 1e-5, 7)[:, None, None] * rng.uniform(0.3, 3, (COUNT, 1))
    w = rng.normal(0, 1, (7, COUNT, 320)) * sizes
    w[0], w[3, ::5] = rng.normal(0, 0.02, w[0].shape), 0
    w = w.cumsum(axis=0).astype(np.float32)
    return w, [{f"layers.0.experts.{i}.weight": x for i, x in enumerate(row)} for row in w]


def test_each_tensor_is_counted_and_the_harm_is_that_of_the_whole(run):
    w, states = run
    result, whole = predict(states)["bf16"], predict(w)["bf16"]
    q = w[:-1].astype(ml_dtypes.bfloat16).astype(np.float32)
    frozen = ((q + np.diff(w, axis=0)).astype(ml_dtypes.bfloat16) == q).mean(axis=2)
    np.testing.assert_array_equal([t.frozen_share for t in result.tensors.values()], frozen.T)
    assert result.freeze_step == whole.freeze_step
    assert result.delivered_progress == pytest.approx(whole.delivered_progress)
    assert result.gain_lost_interval[0] < whole.gain_lost < result.gain_lost_interval[1]


def test_many_curves_at_once_equal_a_plain_loop():
    rng, steps = np.random.default_rng(1), np.arange(3, 30, 5)
    share, active = rng.random((300, 6)) ** 0.5, rng.random((300, 6)) < 0.6
    curves = Curves(steps, active, 0.5)
    for got, window, curve, is_active in zip(
        curves.freeze_steps(share), curves.windows(share), share, active, strict=True
    ):
        stays = [s for s in steps[is_active] if (curve[is_active & (steps >= s)] >= 0.5).all()]
        moving = steps[is_active & (curve < 0.5)].tolist()
        assert got == min(stays, default=None)
        assert window == ((moving[0], moving[-1]) if moving else None)


def test_files_give_the_same_and_a_short_json(run, tmp_path):
    for step, state in enumerate(run[1]):
        save_file(state, tmp_path / f"step_{step}.safetensors")
    printed = CliRunner().invoke(app, ["predict", str(tmp_path), "--short-json"]).stdout
    short, whole = (
        json.loads(printed)["formats"]["bf16"],
        predict(run[1]).to_dict()["formats"]["bf16"],
    )
    assert short.keys() == whole.keys() and short["frozen_share"] == whole["frozen_share"]
    for name, tensor in whole["tensors"].items():
        scalars = {
            key: value for key, value in tensor.items() if "share" not in key and key != "progress"
        }
        assert short["tensors"][name] == scalars
    (path := tmp_path / "short.json").write_text(printed)
    with pytest.raises(InputError, match="short JSON"):
        Prediction.load(path)
