"""Nested dicts of arrays, as JAX keeps parameters, read as the flat dict of their paths."""

import ml_dtypes
import numpy as np
import pytest
import torch

from ulpfreeze import InputError, Schedule, audit, export, predict, preflight

SCHEDULE = Schedule(1e-4, 10)
NAMES = ["params.embed.embedding", "params.layers.0.kernel", "params.layers.1.kernel"]


class Foreign:
    """Another library's array that NumPy can only copy, such as one on an accelerator."""

    def __init__(self, values):
        self.values, self.shape, self.dtype = values, values.shape, values.dtype

    def __array__(self, dtype=None, copy=None):
        return np.array(self.values, dtype)


def run(dtype=np.float32):
    rng = np.random.default_rng(0)
    walk = rng.normal(0, 0.02, (3, 16, 16)) + rng.normal(0, 3e-5, (4, 3, 16, 16)).cumsum(axis=0)
    return walk.astype(dtype)


def flat(arrays):
    return dict(zip(NAMES, arrays, strict=True))


def nested(arrays):
    embedding, *kernels = map(Foreign, arrays)
    layers = [{"kernel": kernel} for kernel in kernels]
    return {"params": {"embed": {"embedding": embedding}, "layers": layers}, "name": "tiny"}


CALLS = {
    "preflight": lambda tree: preflight(tree(run()[0]), SCHEDULE),
    "predict": lambda tree: predict([tree(step) for step in run()]),
    "predict, step by step": lambda tree: predict(map(tree, run())),
    "audit": lambda tree: audit([tree(step) for step in run(ml_dtypes.bfloat16)]),
    "export": lambda tree: export(tree(run()[0]), tree(run()[-1])),
}


@pytest.mark.parametrize("call", CALLS)
def test_nested_arrays_are_named_by_their_path(call):
    result = CALLS[call](nested).to_dict()
    assert list(result["formats"]["bf16"]["tensors"]) == NAMES
    assert result == CALLS[call](flat).to_dict()


def test_statistics_and_optimizer_state_are_not_counted():
    layer = torch.nn.Linear(4, 4, bias=False)
    optimizer = torch.optim.AdamW(layer.parameters())
    layer.weight.sum().backward()
    optimizer.step()
    beside = {
        "batch_stats": {"bn": {"mean": np.zeros(4)}},
        "opt_state": ({"mu": np.ones((16, 16))},),
        "adam": optimizer.state_dict(),
        "layer._extra_state": {"history": np.ones(4)},
        "losses": [np.float32(2.5)],
    }
    assert list(preflight(nested(run()[0]) | beside, SCHEDULE)["bf16"].tensors) == NAMES


def test_two_arrays_with_one_path_are_refused():
    with pytest.raises(InputError, match=r"path 'a\.b'"):
        preflight({"a.b": np.ones(4), "a": {"b": np.ones(4)}}, SCHEDULE)


def test_a_dict_that_holds_itself_is_refused():
    tree = {"w": np.ones(4)}
    tree["self"] = tree
    with pytest.raises(InputError, match="more than 100 levels"):
        preflight(tree, SCHEDULE)
