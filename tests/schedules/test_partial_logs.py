"""Logs that are partial, count batches or hold another metric are completed or refused."""

import json
import math

import numpy as np
import pytest

from ulpfreeze import InputError, Schedule

STEPS = range(10, 2001, 10)
START = range(10, 601, 10)


def lr(step):
    done = step - 1
    return 1e-3 * (done / 100 if done < 100 else (1 + math.cos(math.pi * (done - 100) / 1900)) / 2)


def loss(step):
    return 0.9 - step / 4000


def csv(header, steps, *columns):
    return "\n".join([header, *(",".join(f"{c(s)}" for c in columns) for s in steps)])


def trainer_state(steps):
    log = [{"step": s, "learning_rate": lr(s), "loss": loss(s), "epoch": s / 999} for s in steps]
    return json.dumps({"global_step": steps[-1], "max_steps": 2000, "log_history": log})


def llama_factory(steps, name="learning_rate"):
    rows = ({"current_steps": s, "total_steps": 2000, name: lr(s), "epoch": s / 999} for s in steps)
    return "\n".join(map(json.dumps, rows))


def wandb(run, metric, value):
    names = ",".join(f'"{run} - train/{metric}{end}"' for end in ("", "__MIN", "__MAX"))
    return csv(f'"train/global_step",{names}', STEPS, int, value, value, value)


@pytest.fixture
def read(tmp_path):
    def run(text, **flags):
        (tmp_path / "log.txt").write_text(text)
        return Schedule.from_file(tmp_path / "log.txt", **flags)

    return run


HEADER = "step,lr"
COMPLETABLE = {
    "Trainer's state, part way": (trainer_state(START), {}),
    "a part, and its length": (csv(HEADER, START, int, lr), {"steps": 2000}),
    "the warm-up, and the flags": (
        csv(HEADER, range(10, 51, 10), int, lr),
        {"steps": 2000, "lr": 1e-3, "kind": "cosine"},
    ),
    "the end, and the flags": (
        csv(HEADER, range(1510, 2001, 10), int, lr),
        {"lr": 1e-3, "warmup": 100, "kind": "cosine"},
    ),
    "LLaMA-Factory's": (llama_factory(STEPS), {}),
    "LLaMA-Factory's, part way": (llama_factory(START, "lr"), {}),
    **{
        f"a run named {run}": (wandb(run, "learning_rate", lr), {})
        for run in ("gpt2-lr-3e-4", "momentum 0.9", "loss - step 2", "weight_decay=0.1")
    },
}


@pytest.mark.parametrize("case", COMPLETABLE)
def test_the_whole_schedule_is_recovered(read, case):
    text, flags = COMPLETABLE[case]
    schedule = read(text, **flags)
    assert schedule.steps == 2000
    np.testing.assert_allclose(schedule.rates(STEPS), list(map(lr, STEPS)), atol=2e-6)


REFUSED = {
    "the end alone": (csv(HEADER, range(1510, 2001, 10), int, lr), {}, "the start is missing"),
    "the middle": (csv(HEADER, range(510, 901, 10), int, lr), {"steps": 2000}, "start is missing"),
    "the warm-up": (trainer_state(range(10, 51, 10)), {}, "steps 10 to 50 of 2,000"),
    "another shape": (csv(HEADER, START, int, lr), {"steps": 900}, "not identify one standard"),
    "batches": (csv(HEADER, STEPS, lambda s: 4 * s, lr), {"steps": 2000}, "may count batches"),
    "a loss": (wandb("gpt2-lr-3e-4", "loss", loss), {}, "no column of"),
    "a norm": (wandb("learning rate sweep", "grad_norm", loss), {}, "no column of"),
    **{
        f"cut to {end}": (csv(HEADER, STEPS[:-1], int, lr) + f"\n2000,{end}", {}, "line 201")
        for end in ("1.00", "1.0000e", "1.0000e-", "1.0000e-0")
    },
}


@pytest.mark.parametrize("case", REFUSED)
def test_an_unusable_log_is_refused_with_its_cause(read, case):
    text, flags, message = REFUSED[case]
    with pytest.raises(InputError, match=message):
        read(text, **flags)


@pytest.mark.parametrize("value", [loss, lambda s: s / 2001, lambda s: 0.1 + math.sin(s * s) / 20])
def test_an_unnamed_column_of_implausible_values_warns(read, value):
    with pytest.warns(RuntimeWarning, match="may not hold learning rates"):
        schedule = read(csv("Wall time,Step,Value", STEPS, lambda s: 1.7e9 + s, int, value))
    assert "may not hold learning rates" in schedule.source


@pytest.mark.parametrize(("crash", "resume"), [(1200, 1010), (1200, 1200), (1990, 510), (900, 810)])
def test_a_resumed_runs_rows_replace_the_earlier_ones(read, crash, resume):
    before = csv(HEADER, range(10, crash + 1, 10), int, lr)
    schedule = read(before + csv("", range(resume, 2001, 10), int, lambda s: lr(s) / 2))
    expected = [lr(s) / (2 if s >= resume else 1) for s in STEPS]
    np.testing.assert_allclose(schedule.rates(STEPS), expected)
    assert "a resumed run's rows replace" in schedule.source


@pytest.mark.parametrize("given", ["", "version_0", "version_0/events.out.tfevents.1.host.0"])
def test_a_tensorboard_event_log_is_refused_with_export_instructions(tmp_path, given):
    (tmp_path / "version_0").mkdir()
    (tmp_path / "version_0" / "events.out.tfevents.1.host.0").write_bytes(bytes(24))
    with pytest.raises(InputError, match="Show data download links"):
        Schedule.from_file(tmp_path / given)
