import csv
import io
import sys

import numpy as np
import pandas as pd
import pytest

from tests.report.helpers import HOSTILE, replayed
from ulpfreeze import Prediction
from ulpfreeze.report.rows import as_csv


def test_the_frame_has_a_row_for_each_format_and_tensor():
    prediction = replayed(formats=("bf16", "m20"))
    frame = prediction.to_frame().set_index(["format", "tensor"])
    assert len(frame) == 4
    large, row = prediction["bf16"].tensors["large"], frame.loc["bf16", "large"]
    assert (row["size"], row.freeze_step) == (32, large.freeze_step)
    assert (row.moves_from, row.moves_to) == large.moving_window
    assert row.frozen_share_at_end == large.frozen_share[-1]
    assert row.delivered_progress == large.delivered_progress
    assert frame.freeze_step.dtype == "Int64"
    assert frame.loc["m20"].freeze_step.isna().all()


def test_the_frame_by_step_holds_each_curve():
    prediction = replayed(method="carried")
    frame = prediction.to_frame(per_step=True)
    assert len(frame) == 2 * 2 * 40
    assert "forecast_share" not in frame
    for (fmt, name), rows in frame.groupby(["format", "tensor"]):
        assert rows.step.tolist() == list(range(1, 41))
        for key in ("frozen_share", "never_moved_share", "drift"):
            assert (rows[key] == getattr(prediction[fmt].tensors[name], key)).all()


def test_the_forecast_and_the_reported_steps_have_separate_columns():
    prediction = replayed(["w"], ["bf16"], steps=3)
    prediction.forecast_steps, prediction.forecast_lr = np.array([2, 9]), np.array([0.2, 0.1])
    prediction["bf16"].tensors["w"].forecast_share = np.array([0.25, 0.75])
    frame = prediction.to_frame(per_step=True).set_index("step")
    assert frame.forecast_share.dropna().to_dict() == {2: 0.25, 9: 0.75}
    assert frame.lr.dropna().to_dict() == {2: 0.2, 9: 0.1}
    assert frame.frozen_share.dropna().index.tolist() == [1, 2, 3]


def test_csv_equals_the_frame_and_survives_saving(tmp_path):
    prediction = replayed(formats=("bf16", "m20"), rounding="stochastic")
    frame, text = prediction.to_frame(), as_csv(prediction)
    read = pd.read_csv(io.StringIO(text), dtype=frame.dtypes.to_dict())
    pd.testing.assert_frame_equal(read, frame)
    prediction.save(tmp_path / "saved.json")
    loaded = Prediction.load(tmp_path / "saved.json")
    pd.testing.assert_frame_equal(loaded.to_frame(), frame)


def test_names_are_escaped_in_csv_and_unchanged_in_the_frame():
    prediction = replayed(HOSTILE, ["bf16"])
    names = [row["tensor"] for row in csv.DictReader(io.StringIO(as_csv(prediction)))]
    assert names[:3] == HOSTILE[:3]
    assert names[3:10] == ["'=1+1", "'+1", "'-1", "'@SUM(A1)", "' =2", "''quoted", 'a,"b"']
    assert names[11:] == [r"line\nbreak\x1b[31m\u202e\ud800", r"\t=3", "重み.é"]
    assert replayed(HOSTILE[:11], ["bf16"]).to_frame().tensor.tolist() == HOSTILE[:11]


def test_only_the_frame_needs_pandas(monkeypatch):
    monkeypatch.setitem(sys.modules, "pandas", None)
    prediction = replayed()
    assert len(as_csv(prediction).splitlines()) == 5
    with pytest.raises(ImportError, match='"frame" extra'):
        prediction.to_frame()
