"""`run` leaves the command's output, signals and exit code alone, and says why it saw nothing."""

import signal
import sys
import time

import pytest

from tests.watch.helpers import RUN, SCRIPTS, finish, run, start

pytestmark = pytest.mark.slow
PYTHON = [sys.executable, "-c"]
STEP = """
import torch
p = torch.full((4096,), 0.5, dtype=torch.bfloat16).normal_(0, 0.02).requires_grad_()
optimizer = torch.optim.AdamW([p], 2e-5)
def train(steps):
    for _ in range(steps):
        p.grad = torch.randn_like(p)
        optimizer.step()
"""


@pytest.mark.parametrize(
    ("command", "why"),
    [
        (["true"], "no Python process loaded"),
        ([sys.executable, "-I", "-c", "pass"], "python -I"),
        ([*PYTHON, "import sys; assert 'ulpfreeze' not in sys.modules"], "imported torch"),
        ([*PYTHON, "import torch"], "no torch optimizer took a step"),
    ],
)
def test_seeing_nothing_is_no_all_clear(command, why, tmp_path):
    done = run(tmp_path, command, "--fail-on", "severe")
    assert done.code == 1 and "NOT an all-clear" in done.said and why in done.said
    assert not (tmp_path / "result.json").exists()


def test_the_exit_code_and_both_streams_are_the_commands(tmp_path):
    done = run(tmp_path, ["sh", "-c", "echo out; echo err >&2; exit 7"], "--fail-on", "minor")
    assert (done.code, done.out) == (7, "out\n") and done.err.startswith("err\n")
    assert run(tmp_path, ["true"]).code == 0
    assert run(tmp_path, ["sh", "-c", "kill -TERM $$"]).code == -signal.SIGTERM


def test_bad_arguments_start_nothing(tmp_path):
    assert "cannot start no-such-program" in run(tmp_path, ["no-such-program"]).said
    (tmp_path / "result.json").write_text("{}")
    for flags in ([], ["--trial", "--fix"], ["--fail-on", "some"]):
        assert run(tmp_path, ["rm", "result.json"], *flags).code == 2
    assert (tmp_path / "result.json").exists()


def test_an_existing_sitecustomize_still_runs(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("MINE = True")
    code = (
        "import sys; print(sys.modules['sitecustomize'].MINE, [p for p in sys.path if 'boot' in p])"
    )
    assert run(tmp_path, [*PYTHON, code], PYTHONPATH=str(tmp_path)).out == "True []\n"


def test_a_verdict_comes_early_and_a_signal_reaches_the_command(tmp_path):
    code = f"""{STEP}
import signal, sys, time
signal.signal(signal.SIGTERM, lambda *_: sys.exit(9))
train(34)
time.sleep(200)
"""
    process = start(tmp_path, [*RUN, "--", *PYTHON, code])
    assert any("after 32 steps" in line for line in iter(process.stderr.readline, ""))
    process.terminate()
    done = finish(process, tmp_path)
    assert done.code == 9


def test_stopping_also_ends_the_shell_script(tmp_path):
    script = f"{sys.executable} {SCRIPTS / 'loop.py'} --steps 1000000; touch uploaded"
    done = run(tmp_path, ["sh", "-c", script], "--stop-after", 40)
    time.sleep(0.2)
    assert done.code == 0 and done.result["bf16"].harm == "severe"
    assert not (tmp_path / "uploaded").exists()


def test_a_fault_of_ours_does_not_end_the_training(tmp_path):
    code = f"""{STEP}
import ulpfreeze.watch.sampling
ulpfreeze.watch.sampling.WindowSampler.take = lambda *_: 1 / 0
train(5)
print("done")
"""
    done = run(tmp_path, [*PYTHON, code])
    assert (done.code, done.out) == (0, "done\n")
    assert "ZeroDivisionError" in done.said and "NOT an all-clear" in done.said


def test_an_optimizer_that_cannot_be_fixed_trains_on_and_is_named(tmp_path):
    code = f"""{STEP}
import prodigyopt
optimizer = prodigyopt.Prodigy([p])
train(5)
"""
    done = run(tmp_path, [*PYTHON, code], "--fix")
    assert done.code == 0 and "--fix was NOT applied to Prodigy" in done.said


def test_a_forked_worker_and_optimizers_in_the_backward_pass(tmp_path):
    code = f"""
import multiprocessing, sys
sys.path.append({str(SCRIPTS)!r})
import torch
from shadow import loss_of, network

def train():
    model = network(torch.bfloat16)
    for p in model.parameters():
        optimizer = torch.optim.AdamW([p], 2e-5)
        p.register_post_accumulate_grad_hook(lambda p, o=optimizer: o.step() or o.zero_grad())
    for _ in range(20):
        loss_of(model).backward()

worker = multiprocessing.get_context("fork").Process(target=train)
worker.start()
worker.join()
"""
    done = run(tmp_path, [*PYTHON, code])
    assert "after 20 steps" in done.said
    assert len(done.result["bf16"].tensors) == 6 and done.result["bf16"].harm == "severe"


def test_a_step_reads_nothing_back_from_the_weights_device(tmp_path):
    """Reading a value, or an operation whose shape depends on values, would wait for a GPU."""
    script = """
from torch.utils._python_dispatch import TorchDispatchMode
class Log(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        seen.add(op.overloadpacket.__name__)
        return op(*args, **(kwargs or {}))
class Idle(torch.optim.Optimizer):
    def step(self): pass
optimizer, p.grad = Idle([p], {"lr": 1e-5}), p.detach()
for steps in 3, 28, 3, 28:
    seen = set()
    with Log():
        for _ in range(steps):
            optimizer.step()
    print(*sorted(name for name in seen if "record_function" not in name))
"""
    _, in_a_window, _, between_windows = run(tmp_path, [*PYTHON, STEP + script]).out.splitlines()
    assert (in_a_window, between_windows) == ("cat take", "")


def test_a_compiled_step_is_watched(tmp_path):
    code = f"""{STEP}
optimizer.step = torch.compile(optimizer.step, backend="eager")
train(20)
"""
    done = run(tmp_path, [*PYTHON, code])
    assert "after 20 steps" in done.said and done.result["bf16"].delivered_progress < 0.5


def test_the_watcher_loads_none_of_our_heavy_dependencies(tmp_path):
    code = f"{STEP}\ntrain(40)\nimport sys\nprint({{'numba', 'scipy', 'typer'}} & set(sys.modules))"
    assert run(tmp_path, [*PYTHON, code]).out == "set()\n"


def test_a_diverged_run_still_gets_a_result(tmp_path):
    done = run(tmp_path, [*PYTHON, f"{STEP}\ntrain(20)\np.data.fill_(torch.nan)\ntrain(5)"])
    assert done.code == 0 and "not finite" in done.result.notes[0]
