"""`AdamW` against torch's in float32, and with schedulers, scalers and torch.compile."""

import copy
import io

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler

import ulpfreeze
from ulpfreeze import InputError
from ulpfreeze.optim import GAF, AdamW, LowPrecision

ROUNDINGS = ["stochastic", "kahan"]


def network(dtype=torch.bfloat16):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(16, 33), nn.LayerNorm(33), nn.Linear(33, 4)).to(dtype)


def backward(model, step):
    x = torch.randn(8, 16, generator=torch.Generator().manual_seed(step))
    (model(x.to(model[0].weight.dtype)).float() - x[:, :4]).square().mean().backward()


def train(model, optimizer, steps, step=None):
    for i in steps:
        backward(model, i)
        (step or optimizer.step)()
        optimizer.zero_grad()
    return flat(model)


def flat(model):
    return torch.cat([p.detach().float().flatten() for p in model.parameters()])


def mean_outcome(make, dtype, steps=300, start=1.0, size=20_000):
    """Return the mean displacement and moments. The gradient shrinks, so the moments must decay."""
    p = torch.full((size,), start, dtype=dtype, requires_grad=True)
    optimizer = make([p])
    for step in range(steps):
        p.grad = torch.full_like(p, 1.0 if step < 20 else -0.125)
        optimizer.step()
    state = optimizer.state[p]
    p = p.float() + state.get("compensation", 0)
    return [
        x.float().mean().item() for x in (p.detach() - start, state["exp_avg"], state["exp_avg_sq"])
    ]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("rounding", ROUNDINGS)
@pytest.mark.parametrize(
    "options", [{}, {"maximize": True, "betas": (0.0, 0.9)}, {"weight_decay": 3.0}], ids=str
)
def test_on_average_it_equals_float32_adamw(options, rounding, dtype):
    want = mean_outcome(lambda p: torch.optim.AdamW(p, 1e-4, **options), torch.float32)
    assert mean_outcome(
        lambda p: AdamW(p, 1e-4, rounding=rounding, **options), dtype
    ) == pytest.approx(want, rel=0.02)
    assert (
        mean_outcome(lambda p: torch.optim.AdamW(p, 1e-4, **options), torch.bfloat16, size=1)[0]
        == 0
    )


def test_float16_subnormals_are_rounded_without_bias():
    make = lambda kind: lambda p: kind(p, 1e-8, weight_decay=0)  # noqa: E731
    want = mean_outcome(make(torch.optim.AdamW), torch.float32, 100, -(2.0**-20))
    assert mean_outcome(make(AdamW), torch.float16, 100, -(2.0**-20)) == pytest.approx(
        want, rel=0.02
    )


@pytest.mark.parametrize(("rounding", "size"), [("stochastic", 8), ("kahan", 10)])
def test_bytes_per_weight(rounding, size):
    p = torch.ones(1000, dtype=torch.bfloat16, requires_grad=True)
    p.grad, optimizer = torch.ones_like(p), AdamW([p], rounding=rounding)
    optimizer.step()
    assert 2 * p.nbytes + sum(x.nbytes for x in optimizer.state[p].values()) == 1000 * size + 4
    assert optimizer.state[p].keys() >= {"step", "exp_avg", "exp_avg_sq"}


def test_float32_parameters_equal_torchs_fused_adamw():
    def run(make):
        fp32, low_precision = (
            torch.ones(50, dtype=d, requires_grad=True) for d in (torch.float32, torch.bfloat16)
        )
        optimizer = make([fp32, low_precision])
        for step in range(5):
            fp32.grad, low_precision.grad = (
                torch.linspace(-1, step, 50),
                torch.ones_like(low_precision),
            )
            optimizer.step()
        return fp32

    assert torch.equal(run(AdamW), run(lambda p: torch.optim.AdamW(p, fused=True)))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("rounding", ROUNDINGS)
def test_nan_and_infinity_survive(rounding, dtype):
    p = torch.tensor([np.inf, -np.inf, np.nan, 1, 1], dtype=dtype).repeat(999).requires_grad_()
    p.grad = torch.tensor([1, 1, 1, np.nan, 0], dtype=dtype).repeat(999)
    optimizer = AdamW([p], weight_decay=0, rounding=rounding)
    for _ in range(2):
        optimizer.step()
    np.testing.assert_array_equal(
        p.detach().float().view(-1, 5), [[np.inf, -np.inf, np.nan, np.nan, 1]] * 999
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("rounding", ROUNDINGS)
def test_a_resumed_run_equals_an_unbroken_one(rounding, dtype):
    model = network(dtype)
    optimizer = AdamW(model.parameters(), rounding=rounding, seed=2**64 - 1)
    train(model, optimizer, range(3))
    torch.save(optimizer.state_dict(), file := io.BytesIO())
    other_model = copy.deepcopy(model)
    resumed = AdamW(other_model.parameters(), 1.0)
    resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert torch.equal(
        train(other_model, resumed, range(3, 6)), train(model, optimizer, range(3, 6))
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("wrap", [lambda optimizer: optimizer, LowPrecision])
def test_it_resumes_from_torchs_state_dict(wrap, dtype):
    model = network(dtype)
    theirs = wrap(torch.optim.AdamW(model.parameters(), 3e-2, (0.8, 0.9)))
    train(model, theirs, range(10))
    saved, other_model = copy.deepcopy(theirs.state_dict()), copy.deepcopy(model).bfloat16()
    ours = AdamW(other_model.parameters(), rounding="kahan")
    ours.load_state_dict(saved)
    start = flat(other_model)
    got, want = (
        train(other_model, ours, range(10, 14)) - start,
        train(model, theirs, range(10, 14)) - start,
    )
    assert torch.cosine_similarity(got, want, 0) > 0.95
    assert (
        ours.param_groups[0]["betas"] == (0.8, 0.9)
        and ours.state[other_model[0].weight]["step"] == 14
    )


def test_any_memory_layout_gives_the_same_bits():
    def run(layout):
        torch.manual_seed(0)
        p = torch.randn(4, 5, 3, 3).bfloat16().to(memory_format=layout).requires_grad_()
        optimizer = AdamW([p, torch.zeros(0, dtype=p.dtype, requires_grad=True)])
        for _ in range(3):
            p.grad = torch.randn(3, 3, 5, 4).bfloat16().permute(3, 2, 1, 0)
            optimizer.step()
        return p

    assert torch.equal(run(torch.channels_last), run(torch.contiguous_format))


def test_training_continues_after_the_model_is_cast():
    model = network(torch.float32)
    optimizer = AdamW(model.parameters())
    for dtype in (torch.float32, torch.bfloat16, torch.float32):
        before = flat(model.to(dtype))
        assert 0 < (train(model, optimizer, range(2)) - before).abs().max() < 0.02


def test_autograd_detects_the_in_place_update():
    model = network()
    backward(model, 0)
    loss = model(torch.ones(1, 16).bfloat16().requires_grad_()).sum()
    AdamW(model.parameters()).step()
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


def test_it_works_with_a_scheduler_and_gradient_clipping():
    model = network()
    optimizer, start = AdamW(model.parameters(), torch.tensor(0.1), weight_decay=0), flat(model)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: float(step > 0))
    assert torch.equal(train(model, optimizer, [0]), start)
    scheduler.step()
    backward(model, 1)
    nn.utils.clip_grad_norm_(model.parameters(), 1e-3)
    optimizer.step()
    assert not torch.equal(flat(model), start)


SCHEDULERS = {
    "warm-up": lambda o: lr_scheduler.LambdaLR(o, lambda step: step / 10),
    "chained": lambda o: lr_scheduler.ExponentialLR(o, 0.8),
    "with betas": lambda o: lr_scheduler.OneCycleLR(o, 1e-2, total_steps=10),
}


@pytest.mark.filterwarnings("ignore:Detected call of")
@pytest.mark.parametrize("resume", [False, True])
@pytest.mark.parametrize("lr", [float, torch.tensor])
@pytest.mark.parametrize("schedule", SCHEDULERS.values(), ids=SCHEDULERS)
def test_it_follows_a_scheduler_of_the_optimizer_that_it_replaces(schedule, lr, resume):
    def start(model, late):
        optimizer = torch.optim.AdamW(model.parameters(), lr(1e-2))
        scheduler = schedule(optimizer) if late else None
        optimizer = AdamW(optimizer.param_groups)
        return optimizer, scheduler or schedule(optimizer)

    def run(late):
        model = network()
        parts = start(model, late)
        for step in range(8):
            if resume and step == 4:
                saved = copy.deepcopy([part.state_dict() for part in parts])
                parts = start(model, late)
                for part, state in zip(parts, saved, strict=True):
                    part.load_state_dict(state)
            train(model, parts[0], [step])
            parts[1].step()
        return flat(model)

    assert torch.equal(run(late=True), run(late=False))
    assert not torch.equal(run(late=True), flat(network()))


@pytest.mark.filterwarnings("ignore:Detected call of")
def test_its_own_scheduler_wins_and_the_replaced_optimizer_is_left_alone():
    model = network()
    replaced = torch.optim.AdamW(model.parameters(), 1e-2)
    theirs = lr_scheduler.ExponentialLR(replaced, 0.1)
    keys = set(replaced.param_groups[0])
    optimizer = AdamW(replaced.param_groups)
    ours = lr_scheduler.ExponentialLR(optimizer, 0.5)
    for step in range(3):
        ours.step(), theirs.step()
        train(model, optimizer, [step])
    assert optimizer.param_groups[0]["lr"] == 1e-2 / 8
    assert set(replaced.param_groups[0]) == keys


@pytest.mark.slow
@pytest.mark.parametrize(
    "make",
    [AdamW, lambda p: LowPrecision(torch.optim.AdamW(p), "bf16", "stochastic")],
    ids=["AdamW", "LowPrecision"],
)
def test_torchtune_2516_a_compiled_step_gives_the_uncompiled_bits(make):
    models = network(), network()
    plain, compiled = (make(model.parameters()) for model in models)
    step = torch.compile(compiled.step, backend="eager")
    assert torch.equal(
        train(models[0], plain, range(12)), train(models[1], compiled, range(12), step)
    )


@pytest.mark.slow
@pytest.mark.parametrize("kind", [torch.Tensor.clone, torch.Tensor.numpy])
def test_quantize_within_compiled_code(kind):
    x = kind(torch.randn(100_000))
    rounded = torch.compile(lambda x: ulpfreeze.quantize(x * 2, "e4m3:scaled") + 1, backend="eager")
    for _ in range(5):
        np.testing.assert_array_equal(rounded(x), ulpfreeze.quantize(x * 2, "e4m3:scaled") + 1)


def test_it_steps_in_the_backward_pass():
    model, other_model = network(), network()
    for seed, p in enumerate(model.parameters()):

        def step(p, optimizer=AdamW([p], seed=seed)):  # noqa: B008
            optimizer.step()
            optimizer.zero_grad()

        p.register_post_accumulate_grad_hook(step)
    after = [AdamW([p], seed=seed) for seed, p in enumerate(other_model.parameters())]
    for i in range(4):
        backward(model, i), backward(other_model, i)
        for optimizer in after:
            optimizer.step(), optimizer.zero_grad()
    assert torch.equal(flat(model), flat(other_model)) and not torch.equal(
        flat(model), flat(network())
    )


def test_under_gaf_and_record():
    model = network()
    gaf = GAF(AdamW(model.parameters(), 1e-5), threshold=2)
    with ulpfreeze.record(model, gaf) as recording:
        for step in range(0, 20, 2):
            for micro in (step, step + 1):
                backward(model, micro)
                gaf.accumulate()
            gaf.step()
    result = ulpfreeze.audit(recording)
    assert (result.rounding, result["bf16"].harm) == ("stochastic", "none")
    assert result["bf16"].unchanged_share[-1] > 0.9


def test_its_checkpoints_are_audited_as_stochastic(tmp_path):
    model = network()
    optimizer = AdamW(model.named_parameters(), 1e-6)
    for step in (5, 10):
        train(model, optimizer, range(5))
        saved = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}
        torch.save(saved, tmp_path / f"{step}.pt")
    assert ulpfreeze.audit(tmp_path)["bf16"].harm == "none"


@pytest.mark.parametrize(
    "make",
    [
        lambda p: AdamW(p, 1e-4, eps=1e-12, weight_decay=0),
        lambda p: AdamW(p, 1e-4, eps=1e-12, weight_decay=0, rounding="kahan"),
        lambda p: LowPrecision(
            torch.optim.AdamW(p, 1e-4, eps=1e-12, weight_decay=0), "fp16", "kahan"
        ),
    ],
)
def test_optimi_8_float16_under_a_gradient_scaler(make):
    low_precision, fp32 = (
        torch.ones(4096, dtype=d, requires_grad=True) for d in (torch.float16, torch.float32)
    )
    optimizer, scaler = make([low_precision, fp32]), torch.amp.GradScaler("cpu")
    for step in range(100):
        scaler.scale(
            (low_precision.float() + fp32).sum() * (1e30 if step == 50 else 1e-8)
        ).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    assert scaler.get_scale() == 2**15
    assert [p.float().mean().item() for p in (low_precision, fp32)] == pytest.approx(
        [0.9901] * 2, abs=2.5e-4
    )
    assert optimizer.state[low_precision]["exp_avg"].float().mean() == pytest.approx(1e-8, rel=0.01)


@pytest.mark.parametrize(
    "options",
    [
        {"amsgrad": True},
        {"differentiable": True},
        {"rounding": "up"},
        {"lr": -1},
        {"betas": (1, 1)},
        {"seed": -1},
    ],
    ids=str,
)
def test_an_unsupported_option_is_refused_by_name(options):
    (name,) = options
    with pytest.raises(InputError, match=name):
        AdamW(network().parameters(), **options)
    with pytest.raises(InputError, match=name):
        AdamW([{"params": network().parameters(), **options}])


def test_a_sparse_gradient_changes_nothing():
    model = nn.Sequential(nn.Linear(2, 2), nn.Embedding(3, 2, sparse=True)).bfloat16()
    model[0](model[1](torch.tensor([1]))).sum().backward()
    optimizer, before = AdamW(model.parameters(), 1.0), flat(model)
    with pytest.raises(InputError, match="parameter 2 has a sparse gradient"):
        optimizer.step()
    assert torch.equal(flat(model), before) and not optimizer.state


def state_of(model, make):
    train(model, optimizer := make(model.parameters()), [0])
    return optimizer.state_dict()


@pytest.mark.parametrize(
    ("cause", "state"),
    {
        "other shapes": lambda: state_of(
            nn.Sequential(nn.Linear(16, 7), nn.LayerNorm(7), nn.Linear(7, 4)), AdamW
        ),
        "amsgrad": lambda: state_of(network(), lambda p: torch.optim.AdamW(p, amsgrad=True)),
        "coupled": lambda: state_of(network(), lambda p: torch.optim.Adam(p, weight_decay=0.1)),
        "lacks exp_avg": lambda: state_of(network(), lambda p: torch.optim.SGD(p, momentum=0.9)),
        "version 2": lambda: state_of(network(), lambda p: with_newer_version(AdamW(p))),
    }.items(),
)
def test_a_state_that_does_not_fit_changes_nothing(cause, state):
    model = network()
    train(model, optimizer := AdamW(model.parameters(), 0.123), [0])
    before = copy.deepcopy(optimizer.state_dict())
    with pytest.raises(InputError, match=cause):
        optimizer.load_state_dict(state())
    assert optimizer.state_dict()["param_groups"] == before["param_groups"]
    torch.testing.assert_close(optimizer.state_dict()["state"], before["state"], rtol=0, atol=0)


def with_newer_version(optimizer):
    optimizer.param_groups[0]["ulpfreeze_version"] = 2
    return optimizer
