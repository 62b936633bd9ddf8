"""The last update is rebuilt exactly, or not at all."""

import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn, optim
from torch.optim import lr_scheduler as lrs

from tests.checkpoints.makers import TinyLM, dict_run, matrices_first
from tests.checkpoints.oracle import assert_rebuilt
from ulpfreeze.checkpoints.run import open_run
from ulpfreeze.schedules.schedule import Schedule


def cosine(optimizer):
    return lrs.CosineAnnealingLR(optimizer, 30)


def by_hand(optimizer):
    return lrs.LambdaLR(optimizer, lambda done: 1 / (1 + done))


def rebuilt_steps(run):
    return [checkpoint.step for checkpoint in run.checkpoints if checkpoint.last_updates]


def rewrite(folder, change):
    for path in folder.glob("*.pt"):
        contents = torch.load(path)
        change(contents)
        torch.save(contents, path)


@pytest.mark.parametrize(
    "make",
    [
        lambda m: optim.Adam(m.parameters(), 1e-3, weight_decay=0.1),
        lambda m: optim.AdamW(m.parameters(), 1e-3, (0.8, 0.7), amsgrad=True),
        lambda m: optim.AdamW(m.parameters(), 1e-3, maximize=True, fused=True),
        lambda m: optim.AdamW(m.parameters(), torch.tensor(1e-3)),
        lambda m: optim.AdamW(list(m.named_parameters())[::-1], np.float64(1e-3)),
        lambda m: optim.SGD(m.parameters(), 1e-2, 0.9, 0.1, weight_decay=0.1),
        lambda m: optim.SGD(matrices_first(m), 1e-2, 0.9, maximize=True),
    ],
)
def test_optimizers(tmp_path, make):
    live = dict_run(tmp_path, make, lambda o: lrs.CosineAnnealingLR(o, 40))
    assert_rebuilt(open_run([tmp_path]), live)
    assert_rebuilt(open_run([tmp_path / "step_20.pt"]), live)


@pytest.mark.parametrize(
    ("make", "why"),
    [
        *(
            (lambda p, kind=kind: kind(p, 1e-3), "is not recognized")
            for kind in (optim.NAdam, optim.RAdam, optim.Adamax)
        ),
        (lambda p: optim.RMSprop(p, 1e-3), "needs the gradient"),
        (lambda p: optim.Adafactor(p, 1e-3), "needs the gradient"),
        (lambda p: optim.SGD(p, 1e-2), "without momentum"),
    ],
)
def test_other_optimizers_updates_are_not_rebuilt(tmp_path, make, why):
    live = dict_run(tmp_path, lambda model: make(model.parameters()), cosine)
    run = open_run([tmp_path])
    assert not rebuilt_steps(run)
    assert why in " ".join(run.notes)
    assert set(run.checkpoints[0].weights) >= set(live[10])
    assert run.schedule.steps == 30


def test_a_variant_of_sgd_trains_a_group_that_has_no_momentum(tmp_path):
    def make(model):
        matrices = [p for p in model.parameters() if p.ndim > 1]
        vectors = [p for p in model.parameters() if p.ndim <= 1]
        lars = {"params": vectors, "momentum": 0, "trust_coefficient": 1e-3}
        return optim.SGD([{"params": matrices}, lars], 1e-2, 0.9)

    live = dict_run(tmp_path, make, cosine)
    (checkpoint,) = open_run([tmp_path / "step_20.pt"]).checkpoints
    assert set(checkpoint.weights) >= set(live[20])


SCHEDULERS = {
    "cosine": cosine,
    "step": lambda o: lrs.StepLR(o, 10),
    "multistep": lambda o: lrs.MultiStepLR(o, [10, 10, 25], 0.5),
    "exponential": lambda o: lrs.ExponentialLR(o, 0.9),
    "linear": lambda o: lrs.LinearLR(o, 1, 0.1, 30),
    "constant": lambda o: lrs.ConstantLR(o, 0.3, 10),
    "polynomial": lambda o: lrs.PolynomialLR(o, 30, 2),
    "restarts": lambda o: lrs.CosineAnnealingWarmRestarts(o, 10),
    "longer restarts": lambda o: lrs.CosineAnnealingWarmRestarts(o, 5, 2, 1e-5),
    "one cycle": lambda o: lrs.OneCycleLR(o, [1e-2, 1e-3], 30),
    "three phases": lambda o: lrs.OneCycleLR(
        o, 1e-2, 30, anneal_strategy="linear", three_phase=True
    ),
    "cyclic": lambda o: lrs.CyclicLR(o, 1e-4, 1e-3, 4, 7, mode="triangular2"),
    "sequential": lambda o: lrs.SequentialLR(
        o, [lrs.LinearLR(o, 0.1, 1, 12), lrs.CosineAnnealingLR(o, 18)], [12]
    ),
    "chained": lambda o: lrs.ChainedScheduler(
        [lrs.ConstantLR(o, 0.5, 10), lrs.ExponentialLR(o, 0.9)]
    ),
    "lambda": lambda o: lrs.LambdaLR(
        o, lambda n: n / 4 if n < 4 else 0.1 + 0.45 * (1 + math.cos(math.pi * (n - 4) / 26))
    ),
}


@pytest.mark.parametrize("save_first", [False, True])
@pytest.mark.parametrize("name", SCHEDULERS)
@pytest.mark.slow
def test_schedulers_with_a_learning_rate_for_each_group(tmp_path, name, save_first):
    used = []

    def make(model):
        groups = matrices_first(model)
        optimizer = optim.AdamW([groups[0], groups[1] | {"lr": 3e-4}], 1e-3)
        optimizer.register_step_pre_hook(
            lambda o, *_: used.append([g["lr"] for g in o.param_groups])
        )
        return optimizer

    live = dict_run(tmp_path, make, SCHEDULERS[name], save_first=save_first)
    run = open_run([tmp_path])
    assert_rebuilt(run, live)
    schedules = run.schedule, run.tensor_schedules.get("blocks.0.0.bias", run.schedule)
    found = [schedule.rates(np.arange(1, 31)) for schedule in schedules]
    np.testing.assert_allclose(np.transpose(found), used, rtol=1e-9)


@pytest.mark.parametrize("save_first", [False, True])
def test_a_scheduler_stepped_each_epoch(tmp_path, save_first):
    scheduler = lambda o: lrs.CosineAnnealingLR(o, 5)  # noqa: E731
    live = dict_run(tmp_path, scheduler=scheduler, epoch=10, save_first=save_first)
    run = open_run([tmp_path])
    assert_rebuilt(run, live)
    assert run.schedule.steps == 50
    for step in (10, 20, 30):
        assert_rebuilt(open_run([tmp_path / f"step_{step}.pt"]), live, every=False)


def test_a_learning_rate_just_reduced_on_a_plateau(tmp_path):
    def plateau(optimizer):
        scheduler = lrs.ReduceLROnPlateau(optimizer, patience=18)
        return SimpleNamespace(step=lambda: scheduler.step(1.0), state_dict=scheduler.state_dict)

    live = dict_run(tmp_path, scheduler=plateau)
    run = open_run([tmp_path])
    assert_rebuilt(run, live, every=False)
    assert {10, 30} <= set(rebuilt_steps(run))


def test_no_scheduler(tmp_path):
    live = dict_run(tmp_path)
    run = open_run([tmp_path])
    assert_rebuilt(run, live)
    assert "how long the run is" in " ".join(run.notes)
    run = open_run([tmp_path], schedule=Schedule(1e-3, 100, "wsd"))
    assert (run.schedule.steps, run.notes) == (100, [])


def test_the_saved_lr_is_not_mistaken_for_the_last_steps(tmp_path):
    live = dict_run(tmp_path, scheduler=by_hand)
    run = open_run([tmp_path])
    assert not rebuilt_steps(run)
    assert "--lr-file" in " ".join(run.notes)
    steps = np.arange(1, 31)
    # A log written before the scheduler's step, and one written after it.
    for rates in (1e-3 / steps, 1e-3 / (steps + 1)):
        assert_rebuilt(open_run([tmp_path], schedule=Schedule.from_points(steps, rates)), live)


def test_the_users_schedule_fills_in_for_every_group(tmp_path):
    def make(model):
        groups = matrices_first(model)
        return optim.AdamW([groups[0] | {"lr": 1e-4}, groups[1]], 1e-3)

    live = dict_run(tmp_path, make, cosine, save_scheduler=False)
    assert not rebuilt_steps(open_run([tmp_path]))
    for peak in (1e-4, 1e-3):
        run = open_run([tmp_path], schedule=Schedule(peak, 30))
        assert_rebuilt(run, live)
        assert run.schedule.lr == pytest.approx(1e-4)
    run = open_run([tmp_path], schedule=Schedule(1e-3, 60))
    assert not rebuilt_steps(run)
    assert "contradicts the saved learning rates" in " ".join(run.notes)


def test_cycled_momentum_without_its_scheduler(tmp_path):
    dict_run(tmp_path, scheduler=lambda o: lrs.CyclicLR(o, 1e-3, 1e-3, 7), save_scheduler=False)
    run = open_run([tmp_path])
    assert not rebuilt_steps(run)
    assert "cycles the momentum" in " ".join(run.notes)


@pytest.mark.parametrize("kind", [optim.Adam, optim.AdamW])
def test_decay_in_files_from_before_the_decoupled_flag(tmp_path, kind):
    def as_older_torch(contents):
        group = contents["optimizer"]["param_groups"][0]
        del group["decoupled_weight_decay"]
        last = "maximize" if kind is optim.AdamW else "foreach"
        group[last] = group.pop(last)

    live = dict_run(tmp_path, lambda model: kind(model.parameters(), 1e-3, weight_decay=0.5))
    rewrite(tmp_path, as_older_torch)
    assert_rebuilt(open_run([tmp_path]), live)


@pytest.mark.parametrize(("dtype", "kept"), [(torch.bfloat16, True), (torch.float16, False)])
def test_low_precision_moments_are_reported(tmp_path, dtype, kept):
    def downcast(contents):
        for state in contents["optimizer"]["state"].values():
            state.update({key: state[key].to(dtype) for key in ("exp_avg", "exp_avg_sq")})

    dict_run(tmp_path)
    rewrite(tmp_path, downcast)
    run = open_run([tmp_path])
    assert bool(rebuilt_steps(run)) == kept
    assert ("bf16" if kept else "float16") in " ".join(run.notes)


class Squares(nn.Module):
    """Only same-shaped matrices, registered out of alphabetical order."""

    def __init__(self, sometimes=False):
        super().__init__()
        torch.manual_seed(0)
        self.q, self.k, self.v, self.o = (nn.Linear(32, 32, bias=False) for _ in range(4))
        self.sometimes, self.calls = sometimes, 0

    def forward(self, tokens):
        self.calls += 1
        x = torch.randn(16, 32)
        x = x if self.sometimes and self.calls % 4 == 0 else self.q(x)
        return (self.o(self.v(self.k(x).tanh()).tanh()) - 1).square().mean()


def test_an_order_that_the_values_refute_is_not_used(tmp_path):
    live = dict_run(tmp_path, lambda m: optim.AdamW(list(m.parameters())[::-1]), model=Squares())
    assert_rebuilt(open_run([tmp_path]), live)


def test_groups_that_shapes_cannot_tell_apart(tmp_path):
    def make(m):
        first, second = [m.k.weight, m.o.weight], [m.q.weight, m.v.weight]
        return optim.AdamW([{"params": first}, {"params": second, "lr": 1e-4}], 1e-3)

    live = dict_run(tmp_path, make, model=Squares())
    assert_rebuilt(open_run([tmp_path]), live)
    alone = open_run([tmp_path / "step_20.pt"])
    assert not rebuilt_steps(alone)
    assert "named_parameters" in " ".join(alone.notes)
    assert len(alone.checkpoints[0].weights) == 4


def test_groups_sorted_by_name(tmp_path):
    def make(model):
        named = sorted(model.named_parameters())
        return optim.AdamW(
            [{"params": [p for _, p in named if p.ndim == ndim]} for ndim in (2, 1)], 1e-3
        )

    live = dict_run(tmp_path, make, model=TinyLM(layers=12))
    assert_rebuilt(open_run([tmp_path]), live, every=False)
    assert_rebuilt(open_run([tmp_path / "step_20.pt"]), live, every=False)


def test_a_tensor_that_misses_steps(tmp_path):
    live = dict_run(tmp_path, model=Squares(sometimes=True))
    run = open_run([tmp_path])
    assert_rebuilt(run, live, every=False)
    assert set(run.checkpoints[1].last_updates) == {"k.weight", "v.weight", "o.weight"}


@pytest.mark.parametrize("frozen_in_optimizer", [False, True])
def test_frozen_parameters_are_left_out(tmp_path, frozen_in_optimizer):
    def make(model):
        return optim.AdamW(
            [p for p in model.parameters() if frozen_in_optimizer or p.requires_grad]
        )

    model = TinyLM()
    model.blocks[1].requires_grad_(False)
    live = dict_run(tmp_path, make, model=model)
    run = open_run([tmp_path])
    assert_rebuilt(run, live)
    assert run.checkpoints[0].left_out["blocks.1.1.weight"] == "not trained"


def test_names_relative_to_a_submodule(tmp_path):
    def nest(contents):
        contents["model"] = {f"net.{k}": v for k, v in contents["model"].items()}

    live = dict_run(tmp_path, lambda m: optim.AdamW(list(m.named_parameters())[::-1]))
    rewrite(tmp_path, nest)
    renamed = {10: {f"net.{name}": pair for name, pair in live[10].items()}}
    assert_rebuilt(open_run([tmp_path / "step_10.pt"]), renamed)


def test_two_swapped_tensors_leave_the_others_matched(tmp_path):
    def make(model):
        parameters = list(model.parameters())
        parameters[3], parameters[7] = parameters[7], parameters[3]
        return optim.AdamW(parameters)

    live = dict_run(tmp_path, make, model=TinyLM(48, 20), steps=12, every=4)
    run = open_run([tmp_path])
    assert_rebuilt(run, live, every=False)
    assert set(live[4]) - set(run.checkpoints[0].last_updates) == {
        "blocks.0.1.weight",
        "blocks.1.1.weight",
    }
