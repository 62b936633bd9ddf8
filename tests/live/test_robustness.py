"""Recording never loses a trace, never ends the training, and can be read from threads."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest
import torch
from torch import nn

from tests.helpers import backward, network, same_weights, train
from ulpfreeze import predict, record
from ulpfreeze.live import unsharded
from ulpfreeze.stream.trace import Trace


def recorded(path, lr, steps=20, kind=torch.optim.AdamW):
    model = network()
    optimizer = kind(model.parameters(), lr)
    with record(model, optimizer, path=path) as recording:
        train(model, optimizer, range(steps))
    return recording


def format_results(source, *formats):
    return predict(source, *formats).to_dict()["formats"]


@pytest.mark.parametrize("path", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_storage_format_is_detected_at_the_first_step(tmp_path, dtype, path):
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), 2e-5)
    with record(model, optimizer, path=tmp_path / "t" if path else None) as recording:
        train(model.to(dtype), optimizer, range(20))
    result = predict(tmp_path / "t" if path else recording)
    assert result.kind == "audit" and "No fix is needed" not in str(result)


@pytest.mark.parametrize(
    "again", [{"lr": 1e-5}, {"lr": 1e-5, "steps": 3}, {"lr": 1e-3, "kind": torch.optim.SGD}]
)
def test_a_new_run_at_the_same_path_loses_nothing(tmp_path, again):
    path, runs = tmp_path / "run.ulptrace", []
    for index, options in enumerate([{"lr": 1e-3}, again, {"lr": 3e-4}]):
        with pytest.warns(RuntimeWarning, match="earlier") if index else nullcontext():
            runs.append(format_results(recorded(path, **options)))
    kept = [tmp_path / f"run.earlier-{n}.ulptrace" for n in (1, 2)]
    assert [format_results(trace) for trace in (*kept, path)] == runs


@pytest.mark.parametrize("cut", [1, 100, 9000])
def test_a_truncated_trace_has_a_note(tmp_path, cut):
    recorded(path := tmp_path / "t", 1e-3)
    assert not predict(path).notes
    path.write_bytes(path.read_bytes()[:-cut])
    assert any("cut" in note or "truncated" in note for note in predict(path).notes)


def test_the_trace_says_that_groups_were_added(tmp_path):
    model = network()
    optimizer = torch.optim.AdamW(model[0].parameters())
    with record(model, optimizer, path=tmp_path / "t") as recording:
        train(model, optimizer, range(3))
        optimizer.add_param_group({"params": list(model[3].parameters())})
        train(model, optimizer, range(3, 6))
    assert predict(tmp_path / "t").notes == predict(recording).notes
    assert "group" in predict(tmp_path / "t").notes[0]


@pytest.mark.parametrize("sample", [None, 8])
@pytest.mark.parametrize("size", [(50, 4), (3, 4), (4, 10)])
def test_a_resized_parameter_does_not_end_the_training(size, sample):
    model = nn.Embedding(10, 4)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def step():
        model.weight.grad = torch.ones(model.weight.shape)
        optimizer.step()

    with record(model, optimizer, sample=sample) as recording:
        step()
        step()
        model.weight.data = torch.zeros(size)
        with pytest.warns(RuntimeWarning, match="stops after step 2 .*training goes on"):
            step()
        step()
    assert torch.equal(model.weight, torch.full(size, -0.2))
    assert predict(recording)["bf16"].steps[-1] == 2


def test_lazy_layers_are_recorded_once_they_exist():
    def run(watched):
        torch.manual_seed(0)
        model = nn.Sequential(nn.LazyLinear(8), nn.Linear(8, 40))
        optimizer = torch.optim.AdamW(model.parameters())
        recording = record(model, optimizer) if watched else None
        for step in range(5):
            backward(model, step)
            optimizer.step()
        return recording, dict(model.named_parameters())

    recording, weights = run(True)
    assert predict(recording)["bf16"].tensors["0.weight"].size == 8 * 45
    assert same_weights(weights, run(False)[1])


@pytest.mark.parametrize("path", [False, True])
def test_threads_get_the_same_result(tmp_path, path):
    recording = recorded(tmp_path / "t" if path else None, 1e-3, 60)
    formats = ["e5m2", "m5", "bf16", "e5m2"] * 2
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda fmt: format_results(recording, fmt), formats))
    assert results == [format_results(recording, fmt) for fmt in formats]


def test_a_thread_may_read_while_the_run_goes_on():
    model = network()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    with record(model, optimizer) as recording, ThreadPoolExecutor(1) as pool:
        train(model, optimizer, range(2))
        training = pool.submit(train, model, optimizer, range(2, 60))
        while not training.done():
            predict(recording, "m5"), recording.latest()
        training.result()
    assert format_results(recording) == format_results(recorded(None, 1e-3, 60))


def test_an_offloaded_parameter_stops_the_recording_and_is_never_read():
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    with record(model, optimizer) as recording:
        train(model, optimizer, range(3))
        optimizer.zero_grad()
        next(model.parameters()).untyped_storage().resize_(0)
        with pytest.warns(RuntimeWarning, match="stops after step 3 .*offloaded"):
            optimizer.step()
    assert len(predict(recording)["bf16"].steps) == 3


def test_a_model_that_is_cast_after_some_steps_is_no_fp32_reference():
    model = torch.nn.Linear(8, 8)
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    with pytest.warns(RuntimeWarning, match="was cast"), record(model, optimizer) as recording:
        for dtype in [torch.float32] * 3 + [torch.bfloat16] * 3:
            model.zero_grad()
            model.to(dtype)(torch.ones(8, dtype=dtype)).sum().backward()
            optimizer.step()
    result = predict(recording)
    assert result["bf16"].steps.tolist() == [1, 2, 3] and "was cast" in result.notes[0]


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    return lambda: monkeypatch.setattr(unsharded, "_host_is_free", lambda _: True)


def test_a_background_thread_writes_the_same_trace_and_is_never_behind_a_save(
    tmp_path, as_on_a_gpu, monkeypatch
):
    expected = format_results(recorded(tmp_path / "inline", 1e-3))
    as_on_a_gpu()
    real, writers = Trace.append, set()

    def slow(trace, frame):
        writers.add(threading.current_thread())
        time.sleep(0.01)
        real(trace, frame)

    monkeypatch.setattr(Trace, "append", slow)
    model = network()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    with record(model, optimizer, path=tmp_path / "t") as recording:
        train(model, optimizer, range(15))
        optimizer.state_dict()
        assert predict(tmp_path / "t")["bf16"].steps[-1] == 15
        train(model, optimizer, range(15, 20))
    assert threading.main_thread() not in writers
    assert format_results(recording) == expected
    assert (tmp_path / "t").read_bytes() == (tmp_path / "inline").read_bytes()


def test_a_failure_in_the_background_leaves_no_gap_and_training_goes_on(as_on_a_gpu, monkeypatch):
    as_on_a_gpu()
    real = Trace.append

    def failing(trace, frame):
        if frame.step == 4:
            raise MemoryError("no room")
        real(trace, frame)

    monkeypatch.setattr(Trace, "append", failing)
    with pytest.warns(RuntimeWarning, match=r"stops after step 3 \(no room\)"):
        recording = recorded(None, 1e-3)
    assert predict(recording)["bf16"].steps.tolist() == [1, 2, 3]
