"""Frozen counts by ml_dtypes' rounding: measured live, and rebuilt from a checkpoint."""

import numpy as np

import ulpfreeze
from tests.oracle import frozen_mask


def frozen(before, after):
    """Count the coordinates that this step would leave unchanged in bf16."""
    return int(frozen_mask(np.asarray(before, np.float32), np.asarray(after, np.float32)).sum())


def weights_before(checkpoint, name):
    last, after = checkpoint.last_updates[name], checkpoint.weights[name].read().astype(np.float64)
    update = last.exp_avg.read().astype(np.float64)
    if last.exp_avg_sq is not None:
        second = last.exp_avg_sq.read().astype(np.float64) / (1 - last.betas[1] ** last.step)
        update = update / (1 - last.betas[0] ** last.step) / (np.sqrt(second) + last.eps)
    return (after + last.lr * update) / (1 - last.lr * last.weight_decay)


def rebuilt_count(checkpoint, name):
    return frozen(weights_before(checkpoint, name), checkpoint.weights[name].read())


def assert_rebuilt(run, live, *, every=True):
    """Check that each rebuilt update equals the live one. With `every`, none may be missing."""
    assert run.checkpoints
    for checkpoint in run.checkpoints:
        truth = live[checkpoint.step]
        if every:
            assert set(checkpoint.last_updates) == set(checkpoint.weights) == set(truth), run.notes
        for name in checkpoint.last_updates:
            before, after = truth[name]
            np.testing.assert_array_equal(checkpoint.weights[name].read(), after)
            error = np.abs(weights_before(checkpoint, name) - before)
            allowed = 3e-7 * np.abs(before) + 1e-5 * np.abs(after - before).max()
            assert (error <= allowed).all(), (checkpoint.step, name)
            assert abs(rebuilt_count(checkpoint, name) - frozen(before, after)) <= 1


def assert_predicted(path, live):
    """Check that `predict` gives each tensor's live frozen count, give or take one."""
    result = ulpfreeze.predict(path).to_dict()
    assert result["evidence"] == "optimizer-state"
    bf16 = result["formats"]["bf16"]
    for index, step in enumerate(bf16["steps"]):
        assert set(bf16["tensors"]) == set(live[step])
        for name, tensor in bf16["tensors"].items():
            count = round(tensor["frozen_share"][index] * tensor["size"])
            assert abs(count - frozen(*live[step][name])) <= 1, (step, name)
