"""What version 1 of each stored format looks like. Add to these; never edit them."""

import hashlib
import json
from pathlib import Path

import pytest
import torch

from ulpfreeze import Export, Prediction, Trial, fix, predict
from ulpfreeze.optim import CDRGE, GAF, AdamW, LowPrecision

HERE = Path(__file__).parent


def assert_within(old, new):
    """Later releases may add keys, and nothing else."""
    if isinstance(old, dict):
        for key, value in old.items():
            assert_within(value, new[key])
    elif isinstance(old, list):
        for pair in zip(old, new, strict=True):
            assert_within(*pair)
    else:
        assert old == new


def test_a_result_loads_with_every_key():
    path = HERE / "result-1.json"
    assert_within(json.loads(path.read_text()), Prediction.load(path).to_dict())


def test_a_trial_loads_with_every_key():
    path = HERE / "trial-1.json"
    assert_within(json.loads(path.read_text()), Trial.load(path).to_dict())


def test_a_result_saved_without_harm_loads_as_undetermined():
    old = Prediction.load(HERE / "result-1.json")
    assert old["bf16"].harm == "undetermined"
    assert "harm undetermined" in old.to_text(verbose=True)


def test_a_trace_replays_to_the_same_shares(tmp_path):
    (tmp_path / "trace").write_bytes(bytes.fromhex((HERE / "trace-1.hex").read_text()))
    replayed, stored = (
        predict(tmp_path / "trace")["bf16"],
        Prediction.load(HERE / "result-1.json")["bf16"],
    )
    for name, tensor in stored.tensors.items():
        assert replayed.tensors[name].frozen_share.tolist() == tensor.frozen_share.tolist()


def test_an_export_loads_with_every_key():
    path = HERE / "export-1.json"
    assert_within(json.loads(path.read_text()), Export.load(path).to_dict())


def test_an_export_saved_without_a_source_loads_with_none():
    old = Export.load(HERE / "export-1.json")
    assert (old.source, old.files) == (None, {})
    assert old.to_text().startswith("bf16: nearest rounding keeps 79%")


def test_optimizer_states_load():
    w = torch.nn.Parameter(torch.ones(2))
    sgd = torch.optim.SGD([w], 2.0**-9)
    optimizer = GAF(LowPrecision(sgd, "bf16", "kahan"))
    entry = {"version": 1, "format": "bf16", "rounding": "kahan", "seed": "0", "shapes": [[2]]}
    entry |= {"history": torch.tensor([[[0.0, 2, 0, 0, 1]]], dtype=torch.float64), "missed": 0}
    entry |= {"kahan": {0: torch.tensor([2.0**-8, 0], dtype=torch.bfloat16)}, "masters": {}}
    gaf = {"version": 1, "seed": 0, "skipped": 1, "history": [1.5]}
    optimizer.load_state_dict(sgd.state_dict() | {"low_precision": entry, "gaf": gaf})
    for _ in range(2):
        w.grad = -torch.ones(2)
        optimizer.accumulate()
    optimizer.step()
    assert (w.tolist(), optimizer.skip_rate) == ([1 + 2.0**-7, 1], 0.5)
    assert optimizer.optimizer.measured().steps.tolist() == [1, 2]

    zero_order = CDRGE([w], 0.1)
    zero_order.load_state_dict(
        zero_order.state_dict() | {"cdrge": {"version": 1, "seed": 7, "steps": 3}}
    )
    assert (zero_order.seed, zero_order.steps) == (7, 3)


def test_adamws_state_loads_and_draws_the_same_bits():
    w = torch.nn.Parameter(torch.ones(16, dtype=torch.bfloat16))
    group = {"lr": 2.0**-9, "betas": (0.5, 0.5), "eps": 0.0, "weight_decay": 0.0, "params": [0]}
    group |= {"amsgrad": False, "maximize": False, "foreach": None, "capturable": False}
    group |= {"differentiable": False, "fused": None, "decoupled_weight_decay": True}
    group |= {"rounding": "stochastic", "seed": 7, "ulpfreeze_version": 1}
    state = {"step": torch.tensor(99.0), "exp_avg": w.detach() * 1, "exp_avg_sq": w.detach() * 1}
    optimizer = AdamW([w])
    optimizer.load_state_dict({"state": {0: state}, "param_groups": [group]})
    w.grad = torch.ones_like(w)
    optimizer.step()
    assert "".join(str(int(moved)) for moved in w < 1) == "0100100011111100"


def test_a_fixed_optimizers_state_loads_and_draws_the_same_bits():
    w = torch.nn.Parameter(torch.ones(16, dtype=torch.bfloat16))
    optimizer = fix(torch.optim.SGD([w], 2.0**-9), seed=7)
    (group,) = optimizer.state_dict()["param_groups"]
    group |= {"ulpfreeze_fix_version": 1, "ulpfreeze_rounding": "stochastic"}
    group |= {"ulpfreeze_step": 99, "ulpfreeze_fixed_steps": 99}
    optimizer.load_state_dict({"state": {}, "param_groups": [group]})
    w.grad = torch.ones_like(w)
    optimizer.step()
    assert "".join(str(int(moved)) for moved in w < 1) == "0100100011111100"  # as AdamW's above


def digest_of_a_run(wrapper, dtype, rounding):
    """The inputs are exact in either dtype, and reach down into float16's subnormals."""
    position = torch.arange(70_001)
    w = (((position * 37) % 255 - 127) * 2.0 ** -(position % 18 + 7)).to(dtype).requires_grad_()
    if wrapper == "AdamW":
        optimizer = AdamW([w], 1e-4, rounding=rounding, seed=7)
    else:
        name = "bf16" if dtype == torch.bfloat16 else "fp16"
        optimizer = LowPrecision(torch.optim.SGD([w], 2.0**-13, 0.5), name, rounding, 7)
    for step in range(1, 11):
        w.grad = (((position * step) % 63 - 31) / 16).to(dtype)
        optimizer.step()
    return hashlib.sha256(w.detach().view(torch.int16).numpy().tobytes()).hexdigest()[:12]


@pytest.mark.parametrize(
    ("wrapper", "dtype", "rounding", "at_commit_11a3736"),
    [
        ("AdamW", torch.bfloat16, "stochastic", "dc26bdb82a6b"),
        ("AdamW", torch.bfloat16, "kahan", "6df4b6f0fc42"),
        ("AdamW", torch.float16, "stochastic", "a353664e762c"),
        ("AdamW", torch.float16, "kahan", "7ea8c89f932c"),
        ("LowPrecision", torch.bfloat16, "stochastic", "3d473bd6b5db"),
        ("LowPrecision", torch.bfloat16, "kahan", "796bad116096"),
        ("LowPrecision", torch.float16, "stochastic", "eb5c4eb395ab"),
        ("LowPrecision", torch.float16, "kahan", "116922732300"),
    ],
)
def test_a_seed_gives_the_released_bits(wrapper, dtype, rounding, at_commit_11a3736):
    assert digest_of_a_run(wrapper, dtype, rounding) == at_commit_11a3736
