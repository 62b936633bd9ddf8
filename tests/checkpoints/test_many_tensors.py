"""The paths that a mixture of experts takes, against torch's own reader and the true pairs."""

import numpy as np
import pytest
import torch

from ulpfreeze.checkpoints import matching
from ulpfreeze.checkpoints.files import open_file
from ulpfreeze.checkpoints.files.tensor import read_flat
from ulpfreeze.checkpoints.files.tensor_records import TensorRecords
from ulpfreeze.checkpoints.run import open_run
from ulpfreeze.errors import InputError


@pytest.mark.parametrize("device", ["cpu", "cuda:0", "cuda:12"])
def test_records_that_are_read_in_one_step_are_what_torch_saved(tmp_path, monkeypatch, device):
    generator = torch.Generator().manual_seed(0)
    shapes = [(), (3,), (300, 2), (2, 3, 4), (2, 1, 3, 2), (1, 2, 1, 2, 3), (70_000,), (0, 3)]
    dtypes = [torch.float32, torch.bfloat16, torch.float16, torch.float64]
    saved = {
        f"t{i}": torch.randn(shapes[i % 8], generator=generator).to(dtypes[i // 8 % 4])
        for i in range(80)  # enough for the memo's long indices
    }
    saved |= {"tied": saved["t74"], "transposed": saved["t66"].T, "offset": saved["t6"][300:]}
    saved["parameter"] = torch.nn.Parameter(torch.ones(3))
    # A GPU's tag is a new string for each tensor, and the CPU's is one string.
    tag = (lambda _: "cpu") if device == "cpu" else (lambda _: "".join(device))
    monkeypatch.setattr(torch.serialization, "location_tag", tag)
    torch.save(saved, tmp_path / "a.pt")
    real, taken = TensorRecords.arguments, []

    def watched(records, memo):
        taken.append(real(records, memo))
        return taken[-1]

    monkeypatch.setattr(TensorRecords, "arguments", watched)
    opened = open_file(tmp_path / "a.pt")
    assert sum(map(bool, taken)) > 70
    for name, tensor in saved.items():
        np.testing.assert_array_equal(opened[name].read(), tensor.detach().double().numpy())
    assert opened["tied"].storage == opened["t74"].storage
    flat = torch.cat([tensor.detach().double().flatten() for tensor in saved.values()])
    np.testing.assert_array_equal(read_flat(list(opened.values()), np.float64), flat)


def test_a_file_that_is_cut_after_opening_is_named(tmp_path):
    torch.save({"a": torch.ones(50_000), "b": torch.ones(50_000)}, path := tmp_path / "a.pt")
    opened = open_file(path)
    path.write_bytes(path.read_bytes()[:300_000])
    with pytest.raises(InputError, match=r"a\.pt is truncated"):
        read_flat(list(opened.values()), np.float32)


def matched_momenta(folder, grouped):
    """Train experts with unnamed state. Return the momenta as they were matched, and the truth."""
    generator = torch.Generator().manual_seed(0)
    model = {}
    for i in range(24):
        model[f"experts.{i}.weight"] = torch.randn(16, 64, generator=generator).requires_grad_()
        model[f"experts.{i}.scale"] = torch.randn(512, generator=generator).requires_grad_()
    optimizer = torch.optim.AdamW(grouped(model), 1e-3)
    for step in (1, 2, 3):
        for p in model.values():
            p.grad = torch.randn(p.shape, generator=generator)
        optimizer.step()
        saved = {"model": model, "optimizer": optimizer.state_dict()}
        torch.save(saved, folder / f"step_{step}.pt")
    updates = open_run([folder]).checkpoints[-1].last_updates
    truth = {name: optimizer.state[p]["exp_avg"].numpy() for name, p in model.items()}
    return {name: update.exp_avg.read() for name, update in updates.items()}, truth


def by_shape(named):
    return [{"params": [p for _, p in named if p.ndim == ndim]} for ndim in (2, 1)]


@pytest.mark.parametrize(
    ("grouped", "by_order"),
    [
        (lambda model: model.values(), True),
        (lambda model: by_shape(model.items()), True),
        (lambda model: by_shape(sorted(model.items())), True),
        (lambda model: by_shape(list(model.items())[::-1]), False),
    ],
    ids=["one group", "two groups", "sorted by name", "reversed"],
)
def test_many_slots_are_matched_by_order_unless_movement_refutes_it(
    tmp_path, monkeypatch, grouped, by_order
):
    monkeypatch.setattr(matching, "_MANY_SLOTS", 10)
    monkeypatch.setattr(matching, "_SAMPLED_SLOTS", 6)
    if by_order:
        monkeypatch.delattr(matching, "_by_all_evidence")
    found, truth = matched_momenta(tmp_path, grouped)
    assert found.keys() == truth.keys()
    for name, momentum in found.items():
        np.testing.assert_array_equal(momentum, truth[name])
