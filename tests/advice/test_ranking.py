"""Each fix's memory is what it really takes, and its code runs as printed in a real trainer."""

import pytest
import torch

import ulpfreeze
from tests.callbacks.helpers import Net, examples, flat
from ulpfreeze import Schedule, audit, predict, preflight, record

KINDS = [
    "adamw",
    "adamw-kahan",
    "stochastic",
    "kahan",
    "mantissa",
    "fp32-tensors",
    "master",
    "lr-floor",
]


@pytest.fixture(scope="module")
def advice():
    return preflight(Net(), Schedule(2e-4, 200))["bf16"].advice


def fix_of(advice, kind):
    return next(fix for fix in advice.fixes if fix.kind == kind)


def step(model, optimizer):
    rows = torch.utils.data.default_collate(examples(8))
    model(**rows)["loss"].backward()
    optimizer.step()


def lasting_bytes(model, optimizer):
    state = optimizer.state_dict()
    extras = state.get("low_precision", {})
    tensors = [x for entry in state["state"].values() for x in entry.values() if x.ndim]
    tensors += [x for key in ("kahan", "masters") for x in extras.get(key, {}).values()]
    tensors += [x for p in model.parameters() for x in (p, p.grad)]
    return sum(x.nbytes for x in tensors) / sum(p.numel() for p in model.parameters())


@pytest.mark.parametrize("kind", ["none", *KINDS])
def test_a_fix_takes_the_bytes_that_it_says(advice, kind):
    model, fix = Net().bfloat16(), fix_of(advice, kind)
    names = {
        "model": model,
        "optimizer": torch.optim.AdamW(model.parameters()),
        "ulpfreeze": ulpfreeze,
    }
    exec(fix.code and fix.code_for["loop"], names)
    for _ in range(fix.step or 1):
        step(model, names["optimizer"])
    assert lasting_bytes(model, names["optimizer"]) == pytest.approx(fix.total_bytes_per_parameter)


def test_the_cheapest_is_chosen_on_all_the_bytes(advice):
    assert (advice.recommended, advice.current_bytes_per_parameter) == ("stochastic", 8)
    stochastic = fix_of(advice, "stochastic")
    assert (stochastic.bytes_per_parameter, stochastic.total_bytes_per_parameter) == (2, 8)
    totals = [fix.total_bytes_per_parameter for fix in advice.fixes]
    assert totals == sorted(totals)


def recorded(make, dtype=torch.float32):
    model = Net().to(dtype)
    with record(model, optimizer := make(model.parameters())) as recording:
        for _ in range(3):
            step(model, optimizer)
    return recording


@pytest.mark.parametrize(
    ("make", "now"),
    [
        (lambda p: torch.optim.AdamW(p, 1e-6), 8),
        (lambda p: torch.optim.Adam(p, 1e-6, weight_decay=0.1), 8),
        (lambda p: torch.optim.AdamW(p, 1e-6, amsgrad=True), 10),
        (lambda p: torch.optim.SGD(p, 1e-5, momentum=0.9), 6),
        (lambda p: torch.optim.Adafactor(p, 1e-5), 4),
    ],
)
def test_the_advice_keeps_the_runs_own_optimizer_and_its_memory(make, now):
    for result in (predict(recorded(make)), audit(recorded(make, torch.bfloat16))):
        advice = result["bf16"].advice
        fix = fix_of(advice, advice.recommended)
        assert advice.current_bytes_per_parameter == fix.total_bytes_per_parameter == now
        assert fix.code == "ulpfreeze.fix(optimizer)"
        assert fix_of(advice, "kahan").total_bytes_per_parameter == now + 2
        assert ('rounding="kahan"' in str(result)) == fix_of(advice, "kahan").suffices


@pytest.mark.slow
def test_8_bit_state_is_also_offered_torchaos_optimizer():
    torchao = pytest.importorskip("torchao.optim")
    with torch.compiler.set_stance("force_eager"):
        advice = audit(recorded(lambda p: torchao.AdamW8bit(p, 1e-6), torch.bfloat16))[
            "bf16"
        ].advice
        fix = fix_of(advice, "torchao-8bit")
        assert (
            fix.total_bytes_per_parameter
            == fix_of(advice, advice.recommended).total_bytes_per_parameter
            == 6
        )
        model = Net().bfloat16()
        exec(fix.code, names := {"optimizer": torchao.AdamW8bit(model.parameters(), 2e-5)})
        assert names["optimizer"].bf16_stochastic_round
        before = flat(model)
        step(model, names["optimizer"])
    assert 0 < (flat(model) != before).mean() < 0.5


@pytest.mark.parametrize("kind", ["adamw", "stochastic"])
def test_the_code_for_the_backward_pass_gives_each_tensor_its_own_bits(advice, kind):
    pair = [torch.ones(4096, dtype=torch.bfloat16, requires_grad=True) for _ in range(2)]
    names = {"optimizer": torch.optim.AdamW(pair, 2e-3), "ulpfreeze": ulpfreeze}
    exec(fix_of(advice, kind).code_for["backward"], names)
    for p in pair:
        p.grad = torch.ones_like(p)
        names["optimizers"][p].step()
    assert abs(torch.corrcoef(torch.stack(pair).detach().float())[0, 1]) < 0.06
    assert pair[0].float().mean().item() == pytest.approx(1 - 2e-3, abs=2e-4)


def assert_resumed(optimizer, steps):
    assert [group["weight_decay"] for group in optimizer.param_groups] == [0.1, 0]
    assert {float(state["step"]) for state in optimizer.state.values()} == {steps}


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_it_runs_in_trainer_from_a_checkpoint_of_torchs_adamw(advice, kind, tmp_path):
    from tests.callbacks.test_trainer import trainer_for

    def make():
        options = {"save_strategy": "steps", "save_steps": 4, "max_steps": 8, "weight_decay": 0.1}
        return trainer_for(tmp_path, model=Net().bfloat16(), learning_rate=2e-4, **options)

    (plain := make()).train()
    trainer = make()
    exec(fix_of(advice, kind).code_for["trainer"], {"trainer": trainer, "ulpfreeze": ulpfreeze})
    trainer.train(resume_from_checkpoint=str(tmp_path / "checkpoint-4"))
    assert_resumed(trainer.optimizer, 8)
    changed = (flat(trainer.model) != flat(plain.model)).any()
    assert changed or fix_of(advice, kind).step > 4
    if kind == "adamw":
        printed = str(audit([tmp_path / "checkpoint-4", tmp_path / "checkpoint-8"]))
        assert printed.startswith("bf16 with stochastic rounding: no harm")


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", KINDS)
def test_it_runs_in_lightning_from_a_checkpoint_of_torchs_adamw(advice, kind, tmp_path):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self, code=""):
            super().__init__()
            self.layers, self.code = Net().layers, code

        def training_step(self, batch):
            return Net.forward(self, **batch)["loss"]

        def configure_optimizers(self):
            groups = [
                {"params": [p for p in self.parameters() if p.ndim == ndim], "weight_decay": decay}
                for ndim, decay in ((2, 0.1), (1, 0))
            ]
            optimizer = torch.optim.AdamW(groups, 2e-4)
            exec(self.code, names := {"self": self, "optimizer": optimizer, "ulpfreeze": ulpfreeze})
            scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(names["optimizer"], 20)
            return [names["optimizer"]], [{"scheduler": scheduler, "interval": "step"}]

    def fit(module, steps, resume=None):
        quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar"], False)
        trainer = lightning.Trainer(
            max_steps=steps, precision="bf16-true", accelerator="cpu", **quiet
        )
        trainer.fit(module, torch.utils.data.DataLoader(examples(), 8), ckpt_path=resume)
        return trainer

    fit(Module(), 10).save_checkpoint(saved := tmp_path / "saved.ckpt")
    plain, fixed = (
        fit(Module(code), 20, saved) for code in ("", fix_of(advice, kind).code_for["lightning"])
    )
    assert_resumed(fixed.optimizers[0], 20)
    assert (flat(fixed.model) != flat(plain.model)).any() or fix_of(advice, kind).step > 10


@pytest.mark.slow
def test_a_trainers_checkpoints_get_the_trainers_code(tmp_path):
    from tests.callbacks.test_trainer import trainer_for

    trainer_for(
        tmp_path, save_strategy="steps", save_steps=4, max_steps=8, learning_rate=1e-5
    ).train()
    code = [line.strip() for line in str(predict(tmp_path)).splitlines() if line.startswith("   ")]
    assert code == ["ulpfreeze.fix(trainer.create_optimizer())"]
