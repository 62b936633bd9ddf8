import json
import pickle
import tracemalloc

import ml_dtypes
import numpy as np
import pytest
import torch
from safetensors.numpy import save_file

from tests.checkpoints.makers import dict_run
from tests.helpers import decaying_walk, network, train
from tests.oracle import frozen_mask, shares
from ulpfreeze import InputError, Prediction, predict, quantize
from ulpfreeze.stream import in_memory

LENGTHS = [f"m{m}" for m in range(1, 24)]


def from_pattern(pattern):
    """One coordinate that moves (m), is frozen (f) or is idle (i) at each step."""
    sizes = {"m": 0.1, "f": 1e-5, "i": 0.0}
    return np.cumsum([1.1, *(sizes[c] for c in pattern)]).astype(np.float32)[:, None]


@pytest.mark.parametrize(
    ("pattern", "step", "window"),
    [
        ("ffmmfmff", 7, (3, 6)),
        ("ffm", None, (3, 3)),
        ("fff", 1, None),
        ("mmi", None, (1, 2)),
        ("imiffi", 4, (2, 2)),
    ],
)
def test_freeze_step_and_window(pattern, step, window):
    result = predict(from_pattern(pattern))["bf16"]
    assert (result.freeze_step, result.moving_window) == (step, window)
    assert result.idle_share.tolist() == [c == "i" for c in pattern]


def test_a_share_at_the_threshold_is_a_freeze():
    w = np.hstack([from_pattern("f"), from_pattern("m")])
    assert predict(w)["bf16"].freeze_step == 1
    assert predict(w, threshold=0.51)["bf16"].freeze_step is None


def test_projected_equals_brute_force():
    w = decaying_walk()
    prediction = predict(w, ["bf16", "FP16"])
    for name, dtype in (("bf16", ml_dtypes.bfloat16), ("float16", np.float16)):
        expected = frozen_mask(w[:-1], w[1:], dtype).mean(axis=1)
        np.testing.assert_array_equal(prediction[name].frozen_share, expected)
        q, d = w[:-1].astype(dtype).astype(np.float32), np.diff(w, axis=0)
        applied = (q + d).astype(dtype).astype(float) - q
        progress = np.sum(applied * d) / np.sum(d.astype(float) ** 2)
        assert prediction[name].delivered_progress == pytest.approx(progress, rel=1e-5)


def test_carried_equals_brute_force():
    w = decaying_walk()[12:]
    result = predict(w, method="carried")["bf16"]
    q, unmoved = w[0].astype(ml_dtypes.bfloat16), True
    for t, d in enumerate(np.diff(w, axis=0)):
        old, q = q, (q.astype(np.float32) + d).astype(ml_dtypes.bfloat16)
        unmoved = unmoved & (q == old)
        assert result.frozen_share[t] == np.mean(q == old)
        assert result.never_moved_share[t] == np.mean(unmoved)
    drift = np.linalg.norm(q.astype(float) - w[-1]) / np.linalg.norm(w[-1])
    assert result.drift[-1] == pytest.approx(drift)


def test_the_sweep_agrees_with_each_length():
    prediction = predict(decaying_walk(), LENGTHS)
    steps = [prediction[name].freeze_step for name in LENGTHS]
    assert prediction.mantissa_freeze_steps == steps
    assert prediction.shortest_mantissa == steps.index(None) + 1
    assert not prediction.mantissa_sampled


def test_many_lengths_of_a_large_array_have_exact_shares():
    w = decaying_walk(steps=3, size=300_000)
    prediction = predict(w, [*LENGTHS, "e5m2"])
    for name in ("m1", "m7", "m15", "m23", "e5m2"):
        alone = predict(w, name)[name]
        np.testing.assert_array_equal(prediction[name].frozen_share, alone.frozen_share)
        assert prediction[name].delivered_progress == pytest.approx(
            alone.delivered_progress, abs=0.03
        )
    assert "sample" in prediction.notes[0]


def test_stochastic_rounding_is_not_reported_as_a_freeze():
    w = (1 + np.arange(51)[:, None] * np.full(4000, 2.0**-14)).astype(np.float32)
    result = predict(w, rounding="stochastic")["bf16"]
    assert (result.freeze_step, result.frozen_share.max()) == (None, 0)
    assert result.unchanged_share == pytest.approx(1 - 2.0**-7)
    assert result.never_moved_share[-1] == pytest.approx((1 - 2.0**-7) ** 50, rel=1e-5)
    assert result.noise_to_signal == pytest.approx(127**0.5, rel=0.05)


@pytest.mark.parametrize(("update", "freezes"), [(1e-5, True), (1e-4, False)])
def test_kahan_freezes_only_when_its_buffer_does(update, freezes):
    w = (1 + np.arange(2001)[:, None] * update).astype(np.float32)
    assert (predict(w, rounding="kahan")["bf16"].freeze_step is not None) == freezes


@pytest.fixture(scope="module")
def states():
    model = network()
    return train(model, torch.optim.AdamW(model.parameters(), 2e-4), range(12))


SAVERS = {
    "safetensors": lambda s, path: save_file({k: v.numpy() for k, v in s.items()}, path),
    "pt": torch.save,
    "npz": lambda s, path: np.savez(path, **s),
}


@pytest.mark.parametrize("method", ["projected", "carried"])
@pytest.mark.parametrize("kind", [*SAVERS, "iterator", "small chunks"])
def test_every_source_gives_the_same(states, kind, method, tmp_path, monkeypatch):
    expected = predict(states, method=method)["bf16"]
    source = iter(states) if kind == "iterator" else states
    if kind in SAVERS:
        source = tmp_path
        for step, state in enumerate(states):
            SAVERS[kind](state, tmp_path / f"step_{step}.{kind}")
    elif kind == "small chunks":
        monkeypatch.setattr(in_memory, "CHUNK", 20_000)
        monkeypatch.setattr("ulpfreeze.stream.chunks._LARGE", 2000)
    got = predict(source, method=method)["bf16"]
    assert got.steps.tolist() == list(range(1, 13))
    for name, tensor in expected.tensors.items():
        np.testing.assert_array_equal(got.tensors[name].frozen_share, tensor.frozen_share)
        if method == "projected":
            np.testing.assert_array_equal(tensor.frozen_share, shares(states, name))


def test_a_folder_of_arrays(tmp_path):
    w = decaying_walk()
    for step, row in enumerate(w):
        np.save(tmp_path / f"step_{step}.npy", row)
    assert predict(tmp_path)["bf16"].freeze_step == predict(w)["bf16"].freeze_step


def test_a_generator_may_yield_the_live_state_dict(states):
    def live():
        model = network()
        for state in states:
            model.load_state_dict(state)
            yield model.state_dict()

    np.testing.assert_array_equal(predict(live())["bf16"].frozen_share, shares(states))
    with pytest.raises(InputError, match="copies"):
        predict(list(live()))


def test_ties_buffers_and_untrained_tensors_stay_out_of_the_totals(states):
    noise = np.random.default_rng(0).normal(size=(13, 5000)).astype(np.float32)
    more = [
        {
            **s,
            "again": s["0.weight"],
            "fixed": noise[0],
            "n": np.int64(i),
            "bn.running_var": noise[i],
        }
        for i, s in enumerate(states)
    ]
    prediction, plain = predict(more), predict(states)
    assert prediction.left_out.keys() == {"again", "fixed", "n", "bn.running_var"}
    np.testing.assert_array_equal(prediction["bf16"].frozen_share, shares(states))
    assert prediction.mantissa_freeze_steps == plain.mantissa_freeze_steps


def test_include_and_exclude(states):
    prediction = predict(states, include="*.weight", exclude=["1.*"])
    assert list(prediction["bf16"].tensors) == ["0.weight", "3.weight"]
    with pytest.raises(InputError, match="matches no tensor"):
        predict(states, include="decoder.*")


def test_memory_does_not_grow_with_the_steps():
    def peak(steps):
        w = decaying_walk(1, 500_000)
        tracemalloc.start()
        predict({"w": w[0] + np.float32(t * 1e-5)} for t in range(steps))
        size = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return size

    peak(3)
    assert peak(120) < peak(12) + 4e6  # the steps between hold 216 MB


def test_overflow_gets_a_note():
    assert "too narrow" in predict(decaying_walk() * 1e4, "e4m3").notes[0]


@pytest.mark.parametrize("step", [0, 7])
@pytest.mark.parametrize("value", [np.nan, -np.inf])
def test_a_value_that_is_not_finite_is_reported_with_its_row(step, value):
    w = decaying_walk()
    w[step, 5] = value
    with pytest.raises(InputError, match=f"row {step} .*NaN or infinity"):
        predict(w)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ([], "empty"),
        (np.ones((1, 4), np.float32), "at least one step"),
        (np.ones((3, 4), int), "int64"),
        ({"w": np.ones(3)}, "for each step"),
        ([{"w": np.ones(3)}, {"w": np.ones(4)}], r"state dict 1 has shape \(4,\)"),
        ([{"w": np.ones(3)}, {"v": np.ones(3)}], "first lacks"),
        (quantize(decaying_walk(), "bf16"), "cannot serve as an fp32 reference"),
        (iter(torch.from_numpy(decaying_walk()).half()), "fp16 values"),
    ],
)
def test_bad_sources(source, message):
    with pytest.raises(InputError, match=message):
        predict(source)


def test_a_reference_may_start_from_bf16_weights():
    w = decaying_walk()
    w[0] = quantize(w[0], "bf16")
    assert predict(w)["bf16"].freeze_step is not None


def test_a_result_survives_saving_and_pickling(states, tmp_path):
    prediction = predict(states, ["bf16", "mxfp4"], "carried")
    copy = pickle.loads(pickle.dumps(prediction))
    prediction.save(tmp_path / "result.json")
    assert (
        Prediction.load(tmp_path / "result.json").to_dict()
        == prediction.to_dict()
        == copy.to_dict()
    )
    assert str(Prediction.load(tmp_path / "result.json")) == str(prediction)
    for content, message in (({"schema": 99}, "upgrade"), ([1], "not a saved result")):
        (tmp_path / "result.json").write_text(json.dumps(content))
        with pytest.raises(InputError, match=message):
            Prediction.load(tmp_path / "result.json")


def test_checkpoints_of_every_step_price_the_fixes_for_their_own_optimizer(tmp_path):
    dict_run(tmp_path, lambda model: torch.optim.SGD(model.parameters(), 1e-4), steps=4, every=1)
    prediction = predict(tmp_path)
    assert prediction.evidence == "every-step"
    # A bf16 weight and its gradient. AdamW's two moments would make it 8.
    assert prediction["bf16"].advice.current_bytes_per_parameter == 4
