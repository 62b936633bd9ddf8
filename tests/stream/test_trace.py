import copy
import multiprocessing
import random
import time

import numpy as np
import pytest
import torch

from tests.helpers import network, same_weights, train
from tests.oracle import shares
from ulpfreeze import InputError, predict, record


def fresh(seed=0, adam=True, width=64):
    model = network(seed, width)
    kind = torch.optim.AdamW if adam else torch.optim.SGD
    return model, kind(model.parameters(), 3e-4 if adam else 0.02)


@pytest.fixture
def trace(tmp_path):
    model, optimizer = fresh()
    with record(model, optimizer, path=tmp_path / "run.ulptrace"):
        train(model, optimizer, range(5))
    return tmp_path / "run.ulptrace"


@pytest.mark.parametrize("adam", [True, False])
@pytest.mark.parametrize("saved_at", [0, 4, 7])
def test_a_resumed_run_continues_with_no_step_doubled(adam, saved_at, tmp_path):
    path, (model, optimizer) = tmp_path / "t", fresh(adam=adam)
    with record(model, optimizer, path=path, sample=None):
        train(model, optimizer, range(saved_at))
        saved = copy.deepcopy((model.state_dict(), optimizer.state_dict()))
        train(model, optimizer, range(saved_at, 7))
    model, optimizer = fresh(1, adam)
    with record(model, optimizer, path=path) as recording:
        model.load_state_dict(saved[0])
        optimizer.load_state_dict(saved[1])
        train(model, optimizer, range(saved_at, 10))
    want = shares(train(*fresh(adam=adam), range(10)))
    for source in (path, recording):
        result = predict(source)["bf16"]
        assert result.steps.tolist() == list(range(1, 11))
        np.testing.assert_array_equal(result.frozen_share, want)


def test_a_change_between_steps_is_not_counted_as_an_update(tmp_path):
    model, optimizer = fresh()
    with record(model, optimizer, path=tmp_path / "t", sample=None):
        first = train(model, optimizer, [0])
        model[0].weight.data.mul_(3)
        second = train(model, optimizer, [1])
    assert predict(tmp_path / "t")["bf16"].frozen_share.tolist() == [
        *shares(first),
        *shares(second),
    ]


def test_a_truncated_trace_gives_its_complete_frames(trace):
    content, whole = trace.read_bytes(), predict(trace)["bf16"].frozen_share
    for length in np.linspace(len(content) // 2, len(content) - 1, 15, dtype=int):
        trace.write_bytes(content[:length])
        part = predict(trace)["bf16"].frozen_share
        assert 1 <= len(part) < 5
        np.testing.assert_array_equal(part, whole[: len(part)])


@pytest.mark.parametrize(("at", "message"), [(9, "upgrade"), (40, "header"), (-5000, "step 5")])
def test_damage_is_named(trace, at, message):
    content = bytearray(trace.read_bytes())
    content[at] ^= 1
    trace.write_bytes(content)
    with pytest.raises(InputError, match=f"run.ulptrace.*{message}"):
        predict(trace)


def test_another_runs_file_is_left_alone(trace, tmp_path):
    content, notes = trace.read_bytes(), tmp_path / "notes.txt"
    notes.write_text("mine")
    with pytest.raises(InputError, match="not a trace"):
        record(*fresh(), path=notes)
    with pytest.raises(InputError, match="other tensors"):
        record(*fresh(width=32), path=trace)
    model, optimizer = fresh(seed=1)
    with pytest.raises(InputError, match="another run"), record(model, optimizer, path=trace):
        train(model, optimizer, [0])
    assert (trace.read_bytes(), notes.read_text()) == (content, "mine")


def test_a_full_disk_stops_the_trace_and_not_the_training(tmp_path):
    resource = pytest.importorskip("resource")
    model, optimizer = fresh()
    predict(train(*fresh(), range(2)))  # compiled before the file size is limited
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with record(model, optimizer, path=tmp_path / "t", sample=None) as recording:
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
        try:
            with pytest.warns(RuntimeWarning, match="training goes on") as caught:
                states = train(model, optimizer, range(8))
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert len(caught) == 1
    assert same_weights(states[-1], train(*fresh(), range(8))[-1])
    assert len(predict(recording)["bf16"].steps) == 8
    np.testing.assert_array_equal(predict(tmp_path / "t")["bf16"].frozen_share, shares(states)[:3])


def keep_training(folder, started):
    torch.set_num_threads(1)
    (model, optimizer), step = fresh(), 0
    if (folder / "saved").exists():
        weights, state, step = torch.load(folder / "saved", weights_only=True)
        model.load_state_dict(weights)
        optimizer.load_state_dict(state)
    with record(model, optimizer, path=folder / "t", sample=None):
        for step in range(step + 1, 100_000):  # noqa: B020
            train(model, optimizer, [step])
            if not started.closed:
                started.send(None)
                started.close()
            if step % 4 == 0:
                torch.save((model.state_dict(), optimizer.state_dict(), step), folder / "saving")
                (folder / "saving").replace(folder / "saved")


@pytest.mark.skipif("forkserver" not in multiprocessing.get_all_start_methods(), reason="POSIX")
@pytest.mark.slow
def test_the_trace_survives_twenty_kills_at_random_moments(tmp_path):
    context, moments = multiprocessing.get_context("forkserver"), random.Random(0)
    context.set_forkserver_preload(["torch._dynamo", "ulpfreeze.live.recording", __name__])
    for _ in range(20):
        receiver, sender = context.Pipe(duplex=False)
        process = context.Process(target=keep_training, args=(tmp_path, sender))
        process.start()
        sender.close()
        receiver.recv()
        time.sleep(moments.uniform(0, 0.05))
        process.kill()
        process.join()
        result = predict(tmp_path / "t")["bf16"]
        assert result.steps.tolist() == list(range(1, len(result.steps) + 1))
    assert len(result.steps) > 4
    np.testing.assert_allclose(
        result.frozen_share, shares(train(*fresh(), result.steps.tolist())), atol=2e-3
    )
