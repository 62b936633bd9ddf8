"""`fix` on each library's optimizers, against the same optimizer on float32 weights."""

import copy
import io
import pickle

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler
from torch.optim.optimizer import register_optimizer_step_pre_hook

import ulpfreeze
from tests.optim.libraries import OPTIMIZERS, build
from ulpfreeze import InputError, fix
from ulpfreeze.optim import GAF, AdamW, LowPrecision, tensor_batches

ROUNDINGS = ["stochastic", "kahan"]
SHAPES = [(96, 64), (33,), (7, 5), ()]


@pytest.fixture(autouse=True)
def small_pieces_and_no_compiler(monkeypatch):
    monkeypatch.setattr(tensor_batches, "CPU_WIDENED_ELEMENTS", 2500)
    with torch.compiler.set_stance("force_eager"):
        yield


def weights(dtype=torch.bfloat16, shapes=SHAPES):
    generator = torch.Generator().manual_seed(0)
    drawn = [torch.randn(shape, generator=generator).mul(0.1).bfloat16() for shape in shapes]
    return [nn.Parameter(x.to(dtype)) for x in drawn]


def set_gradients(parameters, step):
    """A steady part and noise, the same for every dtype."""
    steady, noise = torch.Generator().manual_seed(1), torch.Generator().manual_seed(2 + step)
    for p in parameters:
        grad = torch.randn(p.shape, generator=steady) + torch.randn(p.shape, generator=noise)
        p.grad = grad.bfloat16().to(p.dtype)


def train(parameters, optimizer, steps):
    for step in steps:
        set_gradients(parameters, step)
        optimizer.step()
        optimizer.zero_grad()
    return flat(parameters)


def flat(parameters):
    return torch.cat([p.detach().float().flatten() for p in parameters])


def saved_and_read(optimizer):
    torch.save(optimizer.state_dict(), file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_the_weights_move_as_in_float32(name, dtype):
    def change(dtype, rounding=None):
        parameters = weights(dtype, SHAPES[:3])
        optimizer = build(name, parameters)
        optimizer = fix(optimizer, rounding) if rounding else optimizer
        return train(parameters, optimizer, range(40)) - flat(weights(dtype, SHAPES[:3]))

    want = change(torch.float32)
    if dtype == torch.bfloat16:
        assert change(dtype) @ want / (want @ want) < 0.6
    assert change(dtype, "stochastic") @ want / (want @ want) == pytest.approx(1, abs=0.05)
    assert (change(dtype, "kahan") - want).abs().max() < 2.0**-9  # a ULP of the largest weights


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_the_state_has_the_optimizers_own_keys_and_dtypes(name):
    def described(change):
        parameters = weights(shapes=SHAPES[:3])
        train(parameters, optimizer := change(build(name, parameters)), range(2))
        states = [optimizer.state.get(p, {}).items() for p in parameters]
        # torchao's 8-bit state has a dtype only for show.
        return [
            {k: (x.dtype, x.shape) if type(x) is torch.Tensor else type(x) for k, x in state}
            for state in states
        ]

    assert described(fix) == described(lambda optimizer: optimizer)


@pytest.mark.parametrize("when", ["before loading", "after loading"])
@pytest.mark.parametrize("rounding", ROUNDINGS)
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_resumed_run_equals_an_unbroken_one(name, rounding, when):
    parameters = weights(shapes=SHAPES[:3])
    train(parameters, unbroken := fix(build(name, parameters), rounding, 7), range(3))
    others = copy.deepcopy(parameters)
    resumed = build(name, others)
    if when == "before loading":
        fix(resumed, rounding, 7)
    resumed.load_state_dict(saved_and_read(unbroken))
    fix(resumed, rounding, 7)
    got, want = train(others, resumed, range(3, 6)), train(parameters, unbroken, range(3, 6))
    if when == "after loading" and name in ("NAdam", "Adafactor, transformers"):
        # torch has already cast their float32 state to bfloat16.
        assert (got == want).float().mean() > 0.98
    else:
        assert torch.equal(got, want)


@pytest.mark.parametrize("rounding", ROUNDINGS)
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_checkpoint_goes_to_the_unfixed_optimizer_and_back(name, rounding):
    def change(fixes, dtype=torch.bfloat16):
        parameters, saved = weights(dtype, SHAPES[:3]), None
        for leg, fixed in enumerate(fixes):
            optimizer = build(name, parameters)
            optimizer = fix(optimizer, rounding) if fixed else optimizer
            if saved:
                optimizer.load_state_dict(saved)
            start = with_buffers(parameters, optimizer)
            train(parameters, optimizer, range(10 * leg, 10 * leg + 10))
            saved = saved_and_read(optimizer)
        return with_buffers(parameters, optimizer) - start

    def with_buffers(parameters, optimizer):
        buffers = [optimizer.state.get(p, {}).get("compensation", 0 * p) for p in parameters]
        return flat(parameters) + flat(buffers)

    want = change([False] * 3, torch.float32)
    assert change([True, False, True]) @ want / (want @ want) == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_float32_parameters_are_left_alone(name):
    def run(change, beside):
        parameters = weights(torch.float32, SHAPES[:3])
        optimizer = change(build(name, parameters + beside))
        for step in range(3):
            set_gradients(parameters + beside, step)
            optimizer.step()
        return flat(parameters)

    want = run(lambda optimizer: optimizer, [])
    assert torch.equal(run(fix, []), want)
    assert torch.equal(run(fix, weights(shapes=[(8, 8)])), want)


@pytest.mark.parametrize("rounding", ROUNDINGS)
@pytest.mark.parametrize("name", ["Adam", "SGD, momentum", "Lion", "Adagrad"])
def test_the_bits_depend_on_neither_the_pieces_nor_the_layout(name, rounding, monkeypatch):
    def run(transposed=False):
        parameters = weights()
        if transposed:
            parameters[0].data = parameters[0].data.t().contiguous().t()
        return train(parameters, fix(build(name, parameters), rounding), range(4))

    monkeypatch.setattr(tensor_batches, "CPU_WIDENED_ELEMENTS", 2048)
    in_pieces = run()
    monkeypatch.setattr(tensor_batches, "CPU_WIDENED_ELEMENTS", 1 << 20)
    assert torch.equal(run(), in_pieces) and torch.equal(run(transposed=True), in_pieces)


def test_no_more_than_a_piece_is_widened_at_a_time():
    parameters, seen = weights(), []
    optimizer = fix(build("Lion", parameters))
    update = optimizer.update_fn
    optimizer.update_fn = lambda p, *rest: (seen.append(p.numel()), update(p, *rest))
    train(parameters, optimizer, range(2))
    assert max(seen) == 2500


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("rounding", ROUNDINGS)
def test_torchs_adamw_gets_the_bits_of_ours(rounding, dtype):
    ours, theirs = weights(dtype), weights(dtype)
    want = train(ours, AdamW(ours, 1e-4, rounding=rounding, seed=3), range(5))
    got = train(theirs, fix(torch.optim.AdamW(theirs, 1e-4), rounding, 3), range(5))
    assert torch.equal(got, want)


def test_seeds_steps_tensors_and_state_draw_independent_bits():
    def went_up(seed):
        pair = [nn.Parameter(torch.ones(20_000, dtype=torch.bfloat16)) for _ in "ab"]
        optimizer = fix(torch.optim.SGD(pair, 2.0**-8, momentum=1.0), seed=seed)
        draws = []
        for gradient in (-1.0, -(2.0**-8)):
            for p in pair:
                p.data.fill_(1)
                p.grad = torch.full_like(p, gradient)
            optimizer.step()
            draws += [p > 1 for p in pair]
        return [*draws, optimizer.state[pair[0]]["momentum_buffer"] < -1]

    draws = torch.stack(went_up(0) + went_up(1)).float()
    assert (draws.mean(1) - 0.5).abs().max() < 0.02
    assert (torch.corrcoef(draws) - torch.eye(len(draws))).abs().max() < 0.04


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", ["AdamW", "SGD, momentum"])
def test_before_or_after_a_scheduler(name):
    def run(late):
        parameters = weights()
        optimizer = build(name, parameters)
        if not late:
            assert fix(optimizer) is optimizer
        scheduler = lr_scheduler.LambdaLR(optimizer, lambda step: step)
        assert fix(optimizer) is optimizer
        for step in range(5):
            train(parameters, optimizer, [step])
            scheduler.step()
        return flat(parameters)

    assert torch.equal(run(late=True), run(late=False))
    assert (run(late=True) != flat(weights())).float().mean() > 0.1


@pytest.mark.slow
@pytest.mark.parametrize("late", [False, True])
def test_before_or_after_accelerate(late):
    accelerate = pytest.importorskip("accelerate")
    parameters, plain = weights(), weights()
    optimizer = build("Lion", parameters)
    prepared = accelerate.Accelerator(cpu=True).prepare(optimizer if late else fix(optimizer))
    assert fix(prepared) is prepared
    want = train(plain, fix(build("Lion", plain)), range(3))
    assert torch.equal(train(parameters, prepared, range(3)), want)


def test_hooks_run_once_around_the_whole_step_and_the_closure_once():
    class Subclass(torch.optim.SGD):
        def step(self, closure=None):
            return super().step(closure)

    torch.optim.SGD(weights())  # so that the base class runs hooks too
    parameters, calls = weights(), []
    optimizer = Subclass(parameters, 0.1)
    optimizer.register_step_pre_hook(lambda *_: calls.append(flat(parameters)))
    fix(optimizer).register_step_post_hook(lambda *_: calls.append(flat(parameters)))

    def closure():
        calls.append(torch.is_grad_enabled())
        set_gradients(parameters, 0)
        return 1.5

    assert optimizer.step(closure=closure) == 1.5
    before, grad_enabled, after = calls
    assert torch.equal(before, flat(weights())) and torch.equal(after, flat(parameters))
    assert grad_enabled and not torch.equal(before, after)


def test_a_global_hook_sees_one_step():
    parameters, calls = weights(), []
    with register_optimizer_step_pre_hook(lambda optimizer, *_: calls.append(optimizer)):
        train(parameters, optimizer := fix(build("Lion", parameters)), [0])
    assert calls == [optimizer]


def test_a_model_that_is_cast_later_and_a_group_that_is_added_later():
    first, second = (nn.Parameter(torch.ones(4000)) for _ in "ab")
    optimizer = fix(torch.optim.SGD([first], 1e-4))
    first.data, second.data = first.data.bfloat16(), second.data.bfloat16()
    optimizer.add_param_group({"params": [second]})
    for _ in range(100):
        first.grad = second.grad = torch.ones_like(first)
        optimizer.step()
    assert [p.float().mean().item() for p in (first, second)] == pytest.approx([0.99] * 2, abs=5e-4)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
@pytest.mark.parametrize("name", ["AdamW", "SGD, momentum"])
def test_a_copy_is_fixed_too(name, duplicate):
    parameters = weights()
    train(parameters, optimizer := fix(build(name, parameters), "kahan", 5), range(2))
    others, copied = duplicate((parameters, optimizer))
    assert torch.equal(train(others, copied, [2, 3]), train(parameters, optimizer, [2, 3]))


@pytest.mark.parametrize("name", ["AdamW", "Adam", "Adam, fused"])
def test_float16_under_a_gradient_scaler(name):
    pair = [nn.Parameter(torch.ones(4096, dtype=d)) for d in (torch.float16, torch.float32)]
    optimizer, scaler = fix(build(name, pair)), torch.amp.GradScaler("cpu")
    optimizer.param_groups[0].update(lr=1e-4, eps=1e-12, weight_decay=1e-12)
    for step in range(100):
        scaler.scale((pair[0].float() + pair[1]).sum() * (1e30 if step == 50 else 1e-8)).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    for p in pair:
        assert p.float().mean().item() == pytest.approx(0.9901, abs=2.5e-4)
        assert optimizer.state[p]["exp_avg"].float().mean() == pytest.approx(1e-8, rel=0.01)


@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.Adagrad, torch.optim.SparseAdam])
def test_sparse_gradients(kind):
    def run(dtype):
        table = nn.Embedding.from_pretrained(torch.ones(3, 4000), False, sparse=True).to(dtype)
        optimizer = fix(kind(table.parameters(), 5e-4))
        for _ in range(20):
            table(torch.tensor([1])).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        return 1 - table.weight.float().mean(1)

    torch.testing.assert_close(run(torch.bfloat16), run(torch.float32), rtol=0.05, atol=0)


def test_bitsandbytes_keeps_the_32_bit_state_that_trainer_gives_an_embedding():
    bnb = pytest.importorskip("bitsandbytes")
    model = nn.Sequential(nn.Linear(64, 96, bias=False), nn.Embedding(96, 64)).bfloat16()
    manager = bnb.optim.GlobalOptimManager.get_instance()
    manager.register_module_override(model[1], "weight", {"optim_bits": 32})
    try:
        optimizer = fix(bnb.optim.AdamW8bit(model.parameters()))
        train(list(model.parameters()), optimizer, range(2))
    finally:
        manager.initialize()
    dtypes = [optimizer.state[p]["state1"].dtype for p in model.parameters()]
    assert dtypes == [torch.uint8, torch.float32]


def test_a_schedule_free_optimizer():
    schedulefree = pytest.importorskip("schedulefree")

    def change(dtype):
        parameters = weights(dtype)
        optimizer = fix(schedulefree.AdamWScheduleFree(parameters, 5e-5))
        optimizer.train()
        train(parameters, optimizer, range(100))
        optimizer.eval()
        return flat(parameters) - flat(weights())

    want = change(torch.float32)
    assert change(torch.bfloat16) @ want / (want @ want) == pytest.approx(1, abs=0.05)


class HomeMade(torch.optim.Optimizer):
    """It counts in its group, reads a mark on the parameter, and may normalize all gradients."""

    def __init__(self, parameters, lr=1e-4, pools=None):
        super().__init__(parameters, {"lr": lr, "count": 0})
        self.pools, self.calls = pools, 0

    @torch.no_grad()
    def step(self, closure=None):
        self.calls += 1
        for group in self.param_groups:
            group["count"] += 1
            norm = sum(p.grad.float().square().sum() for p in group["params"]).sqrt()
            divisor = {None: group["count"], "norm": norm, "calls": self.calls}[self.pools]
            for p in group["params"]:
                p.sub_(p.grad * (getattr(p, "multiple", 1) * group["lr"] / divisor))


def test_a_home_made_optimizer():
    pair = [nn.Parameter(torch.ones(20_000, dtype=torch.bfloat16)) for _ in "ab"]
    pair[1].multiple = 3
    optimizer = fix(HomeMade(pair, 1e-3))
    for _ in range(2):
        pair[0].grad = pair[1].grad = torch.ones_like(pair[0])
        optimizer.step()
    moved = [1 - p.float().mean().item() for p in pair]
    assert moved == pytest.approx([1.5e-3, 4.5e-3], rel=0.05)
    assert optimizer.param_groups[0]["count"] == 2


class Wrapping(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__([torch.zeros(1)], {})
        self.by_parameter = {p: torch.optim.SGD([p]) for p in parameters}


def prodigy(parameters):
    return pytest.importorskip("prodigyopt").Prodigy(parameters)


def with_a_compiled_step(parameters):
    optimizer = torch.optim.SGD(parameters)
    optimizer.step = torch.compile(optimizer.step, backend="eager")
    return optimizer


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (torch.optim.LBFGS, "LBFGS, which needs all the tensors"),
        (prodigy, "Prodigy, which needs all the tensors"),
        (lambda p: HomeMade(p, pools="norm"), "HomeMade, which needs all the tensors"),
        (lambda p: HomeMade(p, lr=0.0, pools="calls"), "HomeMade, which needs all the tensors"),
        (Wrapping, "Wrapping, which steps another optimizer: pass that SGD"),
        (lambda p: torch.optim.Adam(p, differentiable=True), "Adam with differentiable"),
        (lambda p: LowPrecision(torch.optim.SGD(p)), "LowPrecision, which rounds"),
        (with_a_compiled_step, "SGD.step was stored or wrapped before fix"),
        (lambda p: p, "expected a torch optimizer, not list"),
    ],
)
def test_what_cannot_be_fixed_is_refused_by_name_and_left_as_it_was(make, cause):
    parameters = weights()
    optimizer = make(parameters)
    kind, random_state = type(optimizer), torch.get_rng_state()
    with pytest.raises(InputError, match=cause):
        fix(optimizer)
    assert type(optimizer) is kind and torch.equal(flat(parameters), flat(weights()))
    assert torch.equal(torch.get_rng_state(), random_state)


def test_a_refusal_waits_for_the_first_low_precision_step():
    parameters = weights(torch.float32)
    train(parameters, optimizer := fix(HomeMade(parameters, pools="norm")), [0])
    for p in parameters:
        p.data = p.data.bfloat16()
    before = flat(parameters)
    with pytest.raises(InputError, match="HomeMade"):
        train(parameters, optimizer, [1])
    assert torch.equal(flat(parameters), before)


def test_a_step_that_was_stored_earlier_cannot_lose_updates_silently():
    optimizer = torch.optim.SGD(weights())
    step = optimizer.step
    fix(optimizer)
    with pytest.raises(InputError, match="call fix before that"):
        step()


@pytest.mark.parametrize(("option", "value"), [("rounding", "nearest"), ("seed", -1)])
def test_a_bad_option_is_refused(option, value):
    with pytest.raises(InputError, match=option):
        fix(torch.optim.SGD(weights()), **{option: value})


def test_a_newer_state_is_refused():
    parameters = weights()
    train(parameters, optimizer := fix(build("SGD", parameters)), [0])
    saved = optimizer.state_dict()
    saved["param_groups"][0]["ulpfreeze_fix_version"] += 1
    with pytest.raises(InputError, match="upgrade ulpfreeze"):
        optimizer.load_state_dict(saved)


@pytest.mark.parametrize(
    ("make", "note"),
    [
        (AdamW, "AdamW already rounds stochastically"),
        (lambda p: LowPrecision(torch.optim.SGD(p), rounding="kahan"), "already uses Kahan"),
        (lambda p: pytest.importorskip("optimi").Lion(p, 1e-4), "Lion already uses Kahan"),
        (
            lambda p: pytest.importorskip("torchao.optim").AdamW8bit(p, bf16_stochastic_round=True),
            "AdamW8bit already rounds stochastically",
        ),
        (lambda p: fix(torch.optim.SGD(p), "kahan"), "SGD already uses Kahan"),
    ],
)
def test_an_optimizer_that_already_compensates_is_left_with_a_note(make, note):
    optimizer = make(weights())
    kind = type(optimizer)
    with pytest.warns(UserWarning, match=note):
        assert fix(optimizer) is optimizer
    assert type(optimizer) is kind


def test_torchs_adamw_is_fixed_after_it_loaded_the_state_of_ours():
    parameters, others = weights(), weights()
    theirs = torch.optim.AdamW(others)
    theirs.load_state_dict((ours := AdamW(parameters, 1e-5)).state_dict())
    assert torch.equal(train(others, fix(theirs), range(3)), train(parameters, ours, range(3)))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["AdamW", "Lion"])
def test_a_compiled_step_gives_the_uncompiled_bits(name):
    plain, others = weights(), weights()
    compiled = fix(build(name, others))
    compiled.step = torch.compile(compiled.step, backend="eager")
    with torch.compiler.set_stance("default"):
        got = train(others, compiled, range(3))
    assert torch.equal(got, train(plain, fix(build(name, plain)), range(3)))


def test_autograd_detects_the_in_place_update():
    parameters = weights()
    loss = parameters[0].square().sum()
    train(parameters, fix(build("Lion", parameters)), [0])
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


@pytest.mark.parametrize("rounding", ROUNDINGS)
@pytest.mark.parametrize("name", ["AdamW", "Lion"])
def test_checks_of_a_fixed_run_find_no_harm(name, rounding, tmp_path):
    def run(change, folder):
        model = nn.ParameterList(weights(shapes=[(256, 256)] * 2))
        optimizer = change(build(name, model))
        folder.mkdir()
        with ulpfreeze.record(model, optimizer) as recording:
            for step in (0, 100, 200):
                train(list(model), optimizer, range(max(step - 100, 0), step))
                saved = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
                torch.save(saved | {"step": step}, folder / f"step_{step}.pt")
        before = ulpfreeze.preflight(model, ulpfreeze.Schedule(2e-5, 200), optimizer=optimizer)
        checks = before, ulpfreeze.audit(recording), ulpfreeze.audit(folder)
        return [check["bf16"].harm for check in checks]

    assert run(lambda optimizer: fix(optimizer, rounding), tmp_path / "fixed") == ["none"] * 3
    assert "none" not in run(lambda optimizer: optimizer, tmp_path / "plain")


def test_an_unfixed_optimizer_is_not_cleared_by_a_fixed_runs_checkpoint():
    model = nn.ParameterList(weights())
    train(list(model), fixed := fix(build("AdamW", model)), [0])
    (plain := build("AdamW", model)).load_state_dict(fixed.state_dict())
    result = ulpfreeze.preflight(model, ulpfreeze.Schedule(2e-5, 200), optimizer=plain)
    assert result.rounding == "nearest" and result["bf16"].harm != "none"


@pytest.mark.parametrize("name", ["AdamW", "Lion"])
@pytest.mark.parametrize("fixes", [(True, True), (True, False), (False, True)], ids=str)
def test_an_audit_trusts_the_checkpoints_only_if_every_step_was_fixed(name, fixes, tmp_path):
    model, state = nn.ParameterList(weights()), None
    for step, fixed in zip((3, 6), fixes, strict=True):
        optimizer = fix(build(name, model)) if fixed else build(name, model)
        if state:
            optimizer.load_state_dict(state)
        train(list(model), optimizer, range(step - 3, step))
        state = saved_and_read(optimizer)
        saved = {"model": model.state_dict(), "optimizer": state, "step": step}
        torch.save(saved, tmp_path / f"step_{step}.pt")
    result = ulpfreeze.audit(tmp_path)
    assert (result.rounding == "stochastic") == (result["bf16"].harm == "none") == all(fixes)


def test_inside_gaf():
    parameters, plain = weights(), weights()
    gaf = fix(GAF(build("Lion", parameters), threshold=2))
    for step in range(3):
        for _ in "ab":
            set_gradients(parameters, step)
            gaf.accumulate()
        gaf.step()
    assert torch.equal(flat(parameters), train(plain, fix(build("Lion", plain)), range(3)))
