"""Printed code, pasted before or after a real scheduler, keeps the learning rate or raises."""

import pytest
import torch
from torch.optim import lr_scheduler
from torch.optim.optimizer import register_optimizer_step_post_hook

import ulpfreeze
from tests.advice.test_ranking import KINDS, fix_of, step
from tests.callbacks.helpers import Net, examples, flat
from ulpfreeze import Schedule, preflight
from ulpfreeze.advice import snippets
from ulpfreeze.formats import get_format

pytestmark = pytest.mark.filterwarnings("ignore")
STEPS, PEAK, FLOOR = 8, 1e-2, 4e-3
SCHEDULERS = {
    "from zero": lambda o: lr_scheduler.LambdaLR(o, lambda i: min(i / 3, (STEPS - i) / 5)),
    "one cycle": lambda o: lr_scheduler.OneCycleLR(o, PEAK, STEPS + 1),
    # These two work out each rate from the one that they find in the group.
    "recursive": lambda o: lr_scheduler.SequentialLR(
        o, [lr_scheduler.LinearLR(o, 0.01, 1, 3), lr_scheduler.CosineAnnealingLR(o, 5)], [3]
    ),
}
CODE = {
    "adamw": snippets.adamw("stochastic"),
    "torchao": snippets.torchao(),
    "stochastic": snippets.rounded("bf16", "stochastic"),
    "kahan": snippets.rounded("bf16", "kahan"),
    "fp32-tensors": snippets.low_precision("bf16", "keep_fp32=['*bias']", names_tensors=True),
    "fp16": snippets.cast(get_format("fp16")),
    "fp32": snippets.cast(get_format("fp32")),
    "lr-floor": snippets.lr_floor(FLOOR),
}
SAME_OBJECT = ["stochastic", "kahan", "fp32", "lr-floor"]
SAME_OPTIMIZER = [*SAME_OBJECT, "fp32-tensors", "fp16"]  # or wrapped


@pytest.fixture
def rates():
    """The learning rate of each step, as the optimizer that changes the weights saw it."""
    seen = []

    def note(optimizer, *_):
        if not hasattr(optimizer, "optimizer"):
            seen.append(float(optimizer.param_groups[0]["lr"]))

    with register_optimizer_step_post_hook(note), torch.compiler.set_stance("force_eager"):
        yield seen


def paste(code, **names):
    if "torchao" in code:
        pytest.importorskip("torchao.optim")
    exec(code, names := names | {"ulpfreeze": ulpfreeze})
    return names


def assert_followed(rates, kind):
    """`rates` has the steps of a run with no fix, and then those of one with it."""
    planned = rates[:STEPS]
    assert len(set(planned)) > 3
    if kind == "lr-floor":
        peak = planned.index(max(planned))
        assert min(planned[:peak]) < FLOOR > planned[-1]
        planned = planned[:peak] + [max(rate, FLOOR) for rate in planned[peak:]]
    assert rates[STEPS:] == pytest.approx(planned, rel=1e-5)


def run_loop(make_scheduler, before="", after=""):
    model = Net().bfloat16()
    optimizer = torch.optim.AdamW(model.parameters(), PEAK)
    optimizer = paste(before, model=model, optimizer=optimizer)["optimizer"]
    scheduler = make_scheduler(optimizer)
    optimizer = paste(after, model=model, optimizer=optimizer)["optimizer"]
    start = flat(model)
    for _ in range(STEPS):
        step(model, optimizer)
        optimizer.zero_grad()
        scheduler.step()
        optimizer.load_state_dict(optimizer.state_dict())  # as on resuming: it makes new groups
    assert (flat(model) != start).mean() > 0.5


def places(early, late):
    return [(kind, "before") for kind in early] + [(kind, "after") for kind in late]


@pytest.mark.parametrize("scheduler", SCHEDULERS)
@pytest.mark.parametrize(("kind", "when"), places(CODE, ["adamw", *SAME_OPTIMIZER]))
def test_a_loop_follows_its_scheduler(kind, when, scheduler, rates):
    run_loop(SCHEDULERS[scheduler])
    run_loop(SCHEDULERS[scheduler], **{when: CODE[kind]["loop"]})
    assert_followed(rates, kind)


@pytest.mark.parametrize("scheduler", SCHEDULERS)
@pytest.mark.parametrize(
    ("kind", "place"), [("torchao", "loop"), ("adamw", "backward"), ("stochastic", "backward")]
)
def test_code_that_cannot_follow_an_earlier_scheduler_raises(kind, place, scheduler):
    with pytest.raises(AssertionError, match="before the lr scheduler"):
        run_loop(SCHEDULERS[scheduler], after=CODE[kind][place])


@pytest.mark.parametrize("kind", ["adamw", "stochastic"])
def test_in_the_backward_pass_no_scheduler_can_drive_the_old_optimizer(kind):
    optimizer = torch.optim.AdamW(Net().bfloat16().parameters())
    earlier = lr_scheduler.ReduceLROnPlateau(optimizer)  # which leaves no mark on it
    paste(CODE[kind]["backward"], optimizer=optimizer)
    with pytest.raises(AttributeError, match="param_groups"):
        earlier.step(1.0)
    with pytest.raises(AttributeError, match="param_groups"):
        SCHEDULERS["from zero"](optimizer)


def test_the_floor_raises_no_group_above_its_own_peak():
    groups = [{"params": [torch.zeros(1)], "lr": lr} for lr in (PEAK, FLOOR / 10, 0.0)]
    optimizer = paste(CODE["lr-floor"]["loop"], optimizer=torch.optim.SGD(groups))["optimizer"]
    scheduler = lr_scheduler.ExponentialLR(optimizer, 0.1)
    optimizer.step()
    scheduler.step()
    optimizer.step()
    assert [group["lr"] for group in optimizer.param_groups] == [FLOOR, FLOOR / 10, 0]


def run_trainer(folder, before="", after=""):
    from tests.callbacks.test_trainer import trainer_for

    options = {"max_steps": STEPS, "warmup_steps": 3, "lr_scheduler_type": "linear"}
    trainer = trainer_for(folder, model=Net().bfloat16(), learning_rate=PEAK, **options)
    paste(before, trainer=trainer)
    if after:
        trainer.lr_scheduler = SCHEDULERS["from zero"](trainer.create_optimizer())
        paste(after, trainer=trainer)
    trainer.train()


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "when"), places(["adamw", "torchao"], SAME_OPTIMIZER))
def test_trainer_follows_its_scheduler(kind, when, rates, tmp_path):
    run_trainer(tmp_path)
    run_trainer(tmp_path, **{when: CODE[kind]["trainer"]})
    assert_followed(rates, kind)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [kind for kind in CODE if kind not in SAME_OPTIMIZER])
def test_a_trainer_that_has_a_scheduler_refuses_a_new_optimizer(kind, tmp_path):
    with pytest.raises(AssertionError, match="before the lr scheduler"):
        run_trainer(tmp_path, after=CODE[kind]["trainer"])


def run_lightning(before="", after=""):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = Net().bfloat16()

        def training_step(self, batch):
            return self.net(**batch)["loss"]

        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.parameters(), PEAK)
            optimizer = paste(before, self=self, optimizer=optimizer)["optimizer"]
            scheduler = {"scheduler": SCHEDULERS["from zero"](optimizer), "interval": "step"}
            return [paste(after, self=self, optimizer=optimizer)["optimizer"]], [scheduler]

    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar"], False)
    trainer = lightning.Trainer(max_steps=STEPS, accelerator="cpu", **quiet)
    trainer.fit(Module(), torch.utils.data.DataLoader(examples(), 8))


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "when"), places(CODE, SAME_OBJECT))
def test_lightning_follows_its_scheduler(kind, when, rates):
    run_lightning()
    run_lightning(**{when: CODE[kind]["lightning"]})
    assert_followed(rates, kind)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [kind for kind in CODE if kind not in SAME_OBJECT])
def test_lightning_refuses_an_optimizer_that_is_replaced_after_its_scheduler(kind):
    with pytest.raises(Exception, match="scheduler"):
        run_lightning(after=CODE[kind]["lightning"])


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "lr-floor"])
def test_code_that_replaces_the_optimizer_says_where_it_goes(kind):
    fix = fix_of(preflight(Net(), Schedule(2e-4, 200))["bf16"].advice, kind)
    assert fix.code == fix.code_for["loop"]
    for place, code in fix.code_for.items():
        assert ("ulpfreeze.optim" in code or place == "backward") == (
            "before the lr scheduler is made" in code
        )
