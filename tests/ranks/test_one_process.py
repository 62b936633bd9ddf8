"""Distributed checkpoints and the trace's lock, which can be tested in one process."""

import os
import subprocess
import sys

import pytest
import torch
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

from tests.ranks.common import bits, network, train
from tests.ranks.storage_checks import fresh, resumes
from ulpfreeze import InputError, predict, record

posix = pytest.mark.skipif(not hasattr(os, "fork"), reason="POSIX")


@pytest.mark.parametrize(
    ("dtype", "rounding", "options"),
    [
        ("emulated", "kahan", {}),
        ("native", "stochastic", {"keep_fp32": "1.*"}),
        ("native", "kahan", {"master_from": 5}),
        ("native", "nearest", {"master_from": 2}),
    ],
)
def test_torch_distributed_checkpoint_resumes_to_the_same_bits(dtype, rounding, options, tmp_path):
    resumes(tmp_path, None, dtype, rounding, **options)


def test_a_distributed_checkpoint_of_another_format_is_refused():
    donor, ours = fresh(None, "emulated", "e5m2"), fresh(None, "emulated", "bf16")
    weights, state = get_state_dict(*donor)
    before = bits(ours[0])
    with pytest.raises(InputError, match="format e5m2"):
        set_state_dict(*ours, model_state_dict=weights, optim_state_dict=state)
    assert bits(ours[0]) == before
    train(*ours, [0])
    assert ours[1].measured().steps.tolist() == [1]


def test_the_step_that_makes_an_empty_state_is_not_recorded():
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with record(model, optimizer) as recording:
        for step in range(2):
            train(model, optimizer, [step])
            optimizer.zero_grad()
            get_state_dict(model, optimizer)
    assert predict(recording)["bf16"].steps.tolist() == [1, 2]


@posix
def test_the_lock_outlasts_a_reader(tmp_path):
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    other = (
        "import sys, pathlib; from ulpfreeze.stream import trace; "
        "trace.open_trace(pathlib.Path(sys.argv[1]), None)"
    )
    with record(model, optimizer, path=tmp_path / "t") as recording:
        train(model, optimizer, [0])
        predict(recording, "e5m2")
        predict(tmp_path / "t")
        done = subprocess.run([sys.executable, "-c", other, tmp_path / "t"], capture_output=True)
        assert b"another run is writing" in done.stderr
        with pytest.raises(InputError, match="another run is writing"):
            record(model, optimizer, path=tmp_path / "t")


@posix
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_worker_does_not_keep_the_lock(tmp_path):
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    (started, starting), (ended, ending) = os.pipe(), os.pipe()
    with record(model, optimizer, path=tmp_path / "t"):
        if not (worker := os.fork()):
            os.write(starting, b".")
            os.read(ended, 1)
            os._exit(0)
        os.read(started, 1)
    try:
        record(model, optimizer, path=tmp_path / "t").close()
    finally:
        os.write(ending, b".")
        for end in (started, starting, ended, ending):
            os.close(end)
    assert os.waitpid(worker, 0)[1] == 0
