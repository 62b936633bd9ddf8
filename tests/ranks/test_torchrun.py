"""`torchrun ... -m ulpfreeze`. Most ranks here are threads; one launch is torchrun's own."""

import json
import os
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from functools import partial
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from safetensors.numpy import load_file, save_file
from typer.core import TyperCommand, TyperGroup

from tests.forecast.helpers import noise_run
from tests.helpers import decaying_walk
from ulpfreeze import Schedule, predict
from ulpfreeze.checkpoints import trajectories
from ulpfreeze.cli import run_as_rank
from ulpfreeze.forecast.samples import GroupSampler
from ulpfreeze.ranks.job import Job

pytestmark = pytest.mark.slow

STEPS = 3
thread = threading.local()


def write_run(folder):
    """Three tensors large enough for a task each, and two small ones that share a task."""
    folder.mkdir()
    shapes = {"a": (512, 256), "gain": (40,), "b": (513, 256), "c": (600, 250), "bias": (7,)}
    walks = {n: decaying_walk(STEPS, np.prod(s), i) for i, (n, s) in enumerate(shapes.items())}
    for step in range(STEPS + 1):
        state = {name: walks[name][step].reshape(shape) for name, shape in shapes.items()}
        save_file(state, folder / f"step_{step}.safetensors")
    return folder


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return write_run(tmp_path_factory.mktemp("divided") / "run")


@pytest.fixture(autouse=True)
def parse_in_turn(monkeypatch):
    """Typer edits os.environ while it parses, which threads share and real ranks do not."""
    turn = threading.RLock()
    for kind in (TyperGroup, TyperCommand):

        def parse(*arguments, real=kind.make_context, **keywords):
            with turn:
                return real(*arguments, **keywords)

        monkeypatch.setattr(kind, "make_context", parse)


def gloo_group(store, rank, size, timeout=60):
    """Build the group that `init_process_group` would, for a rank that is a thread."""
    group, gloo = dist.ProcessGroup(store, rank, size), dist.ProcessGroup.BackendType.GLOO
    backend = dist.ProcessGroupGloo(store, rank, size, timedelta(seconds=60))
    backend._set_default_timeout(timedelta(seconds=timeout))
    group._set_default_backend(gloo)
    group._register_backend(torch.device("cpu"), gloo, backend)
    return group


def launch(*each_ranks_arguments):
    """Run one rank in each thread, and return the exit code and message that all must share."""
    store, size = dist.HashStore(), len(each_ranks_arguments)

    def as_rank(rank, arguments):
        thread.rank = rank
        return run_as_rank(Job(gloo_group(store, rank, size), rank), [*map(str, arguments)])

    with ThreadPoolExecutor(size) as pool:
        (outcome,) = set(pool.map(as_rank, range(size), each_ranks_arguments))
    return outcome


@pytest.mark.parametrize("size", [2, 7])
@pytest.mark.parametrize(
    "options",
    [
        {"format": "bf16"},
        {"format": "e4m3:scaled", "method": "carried", "exclude": "a"},
        {"format": "bf16", "rounding": "stochastic", "seed": 5},
    ],
)
def test_one_result_equal_to_one_process(run, size, options, capsys):
    flags = [f"--{name}={value}" for name, value in options.items()]
    assert launch(*[["predict", run, "--json", *flags]] * size) == (0, "")
    keywords = {"formats" if name == "format" else name: v for name, v in options.items()}
    assert capsys.readouterr().out == json.dumps(predict(run, **keywords).to_dict()) + "\n"


@pytest.fixture(scope="module")
def sparse(tmp_path_factory):
    shapes = {"attn.weight": (512, 256), "norm.weight": (64,), "emb.weight": (520, 256)}
    generator = torch.Generator().manual_seed(0)
    weights = {name: torch.randn(shape, generator=generator) / 50 for name, shape in shapes.items()}
    schedule = Schedule(1e-3, 30, "cosine", min_lr=1e-5)
    return noise_run(tmp_path_factory.mktemp("sparse"), schedule, weights=weights, every=10).folder


@pytest.mark.parametrize(
    ("part", "rounding"), [("state", "nearest"), ("state", "kahan"), ("weights", "nearest")]
)
def test_sparse_checkpoints_too(sparse, part, rounding, capsys):
    flags = ["--json", "--lr=1e-3", "--steps=30", "--min-lr=1e-5", f"--rounding={rounding}"]
    arguments = ["predict", sparse / part, *flags]
    real, readers = GroupSampler.samples, []

    def watched(sampler, *arguments):
        samples = real(sampler, *arguments)
        readers.extend((name, thread.rank) for name in samples)
        return samples

    with mock.patch.object(GroupSampler, "samples", watched):
        assert launch(*[arguments] * 4) == (0, "")
    assert len(readers) == len(dict(readers)) == len({rank for _, rank in readers}) == 3
    schedule = Schedule(1e-3, 30, "cosine", min_lr=1e-5)
    alone = predict(sparse / part, schedule=schedule, rounding=rounding)
    assert alone.evidence == {"state": "optimizer-state", "weights": "schedule"}[part]
    assert capsys.readouterr().out == json.dumps(alone.to_dict()) + "\n"


def test_each_tensor_is_read_by_one_rank(run):
    real, readers = trajectories.group_chunks, []

    def watched(groups, *arguments):
        readers.extend((name, thread.rank) for g in groups for name in g.names)
        yield from real(groups, *arguments)

    with mock.patch.object(trajectories, "group_chunks", watched):
        launch(*[["predict", run]] * 3)
    assert sorted(name for name, _ in readers) == ["a", "b", "bias", "c", "gain"]
    assert len({rank for name, rank in readers if name in "abc"}) == 3


def test_only_rank_0_writes_and_all_share_the_exit_code(run, tmp_path):
    tables = tmp_path / "rows.csv", tmp_path / "no such folder" / "rows.csv"
    assert launch(*[["predict", run, "--fail-on-freeze", "--csv", t] for t in tables]) == (1, "")
    assert [*tmp_path.iterdir()] == [tables[0]]


def test_other_commands_run_once(capsys):
    assert launch(["--version"], ["--version"]) == (0, "")
    assert capsys.readouterr().out.count("ulpfreeze") == 1


def test_bad_input_on_one_rank_ends_them_all(run, tmp_path, capsys):
    def outcome(folder, *flags):
        valid = ["predict", run, "--json"]
        code, message = launch(valid, ["predict", folder, *flags], valid)
        assert code == 2, message
        return message

    assert "absent" in outcome(tmp_path / "absent")
    assert "refused its arguments" in outcome(run, "--no-such-flag")
    assert "different" in outcome(run, "--format=e5m2")
    assert "different" in outcome(run, "--help")
    other = write_run(tmp_path / "other")
    last = other / f"step_{STEPS}.safetensors"
    save_file({name: w * np.nan for name, w in load_file(last).items()}, last)
    assert f"{last}: 'b' holds NaN" in outcome(other)
    last.unlink()
    assert "different" in outcome(other)
    assert "frozen_share" not in capsys.readouterr().out


def test_a_fault_on_one_rank_ends_the_others_within_their_tasks(run):
    real = trajectories.group_chunks

    def endless_or_faulty(*arguments):
        if thread.rank:
            raise MemoryError
        chunk = next(real(*arguments))
        for _ in range(6000):
            time.sleep(0.01)
            yield chunk
        pytest.fail("rank 0 read on for a minute")

    with mock.patch.object(trajectories, "group_chunks", endless_or_faulty):
        code, message = launch(["predict", run], ["predict", run])
    assert code == 3
    assert message.startswith("rank 1 failed") and "MemoryError" in message


def test_a_slow_rank_causes_no_timeout(run, monkeypatch):
    real = trajectories.group_chunks

    def slow(*arguments):
        time.sleep(1.5 * thread.rank)
        return real(*arguments)

    monkeypatch.setitem(globals(), "gloo_group", partial(gloo_group, timeout=2))
    monkeypatch.setattr(trajectories, "group_chunks", slow)
    assert launch(["predict", run], ["predict", run]) == (0, "")


def test_a_rank_that_never_answers_ends_the_job(run):
    store = dist.HashStore()
    with ThreadPoolExecutor(2) as pool:  # rank 1 stays connected, and never answers
        groups = list(pool.map(lambda rank: gloo_group(store, rank, 2, timeout=0.5), range(2)))
    code, message = run_as_rank(Job(groups[0], 0), ["predict", str(run)])
    assert code == 1 and "a rank has stopped responding" in message


def test_a_failed_rank_does_not_wait_long_for_a_stuck_rank_0(monkeypatch):
    """torchrun kills the other ranks only once the failed one has exited."""
    monkeypatch.setattr("ulpfreeze.ranks.job._EXIT_WAIT", 0.2)
    monkeypatch.setattr(dist, "destroy_process_group", lambda _: None)
    store = dist.HashStore()
    with ThreadPoolExecutor(2) as pool:
        jobs = list(pool.map(lambda rank: Job(gloo_group(store, rank, 2), rank), range(2)))
    assert jobs[1].end(2, "bad input") == jobs[0].end(0) == (2, "bad input")
    started = time.monotonic()
    jobs[1].leave()
    assert 0.2 <= time.monotonic() - started < 20


def test_a_bare_cuda_device_is_the_local_ranks_gpu():
    job = Job(gloo_group(dist.HashStore(), 0, 1), local_rank=3)
    job.end(0)
    with mock.patch("torch.cuda.device_count", lambda: 8), mock.patch("torch.cuda.set_device"):
        assert [*map(job.device, ["cuda", "cuda:1", "cpu"])] == ["cuda:3", "cuda:1", "cpu"]


def test_a_workers_own_commands_stay_local(run):
    inherited = {"RANK": "1", "WORLD_SIZE": "2", "TORCHELASTIC_RUN_ID": "job"}
    with mock.patch.dict(os.environ, inherited):
        assert predict(run).parameters > 0
        command = [sys.executable, "-m", "ulpfreeze", "--version"]
        for own_session in {False, sys.platform == "linux"}:
            assert b"ulpfreeze" in subprocess.check_output(command, start_new_session=own_session)


def test_torchrun_itself(run, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    torchrun = (
        f"-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}"
    )
    command = [*torchrun.split(), "-m", "ulpfreeze", "predict", run, "--json", "--fail-on-freeze"]
    done = subprocess.run([sys.executable, *command], capture_output=True, text=True, timeout=300)
    assert done.stdout == json.dumps(predict(run).to_dict()) + "\n", done.stderr
    assert done.returncode == 1
    assert done.stderr.count("exitcode  : 1") == 2, done.stderr
