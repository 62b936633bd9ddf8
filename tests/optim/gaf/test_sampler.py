import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from ulpfreeze.errors import InputError
from ulpfreeze.optim import MatchedBatchSampler

LABELS = np.random.default_rng(0).permutation(np.repeat([0, 1, 2, 7], [600, 301, 95, 4]))


@pytest.mark.parametrize("count", [2, 3, 4])
def test_micro_batches_match_and_follow_the_data(count):
    sampler = MatchedBatchSampler(LABELS, 20, micro_batches=count)
    rows = np.array(list(sampler))
    assert rows.shape == (len(sampler), 20)
    assert len(np.unique(rows)) == rows.size > 0.9 * len(LABELS)
    steps = LABELS[rows].reshape(-1, count, 20)
    assert (steps == steps[:, :1]).all()
    assert np.abs((steps == 0).sum(-1) - 12).max() <= 2


def test_epochs_differ_and_repeat_from_the_seed():
    sampler = MatchedBatchSampler(torch.tensor(LABELS), 20)
    first, second = list(sampler), list(sampler)
    sampler.set_epoch(0)
    assert second != first == list(sampler) != list(MatchedBatchSampler(LABELS, 20, seed=1))
    assert len(np.unique([list(sampler) for _ in range(10)])) == len(LABELS)


def test_ranks_divide_each_step():
    whole = list(MatchedBatchSampler(LABELS, 10, micro_batches=4))
    for rank in (0, 1):
        part = MatchedBatchSampler(LABELS, 10, micro_batches=4, rank=rank, world_size=2)
        assert list(part) == whole[rank::2]
        assert len(part) == len(whole) // 2


def test_serves_a_data_loader_with_named_tasks():
    tasks = ["sum", "copy", "sort"] * 8
    loaded = list(DataLoader(tasks, batch_sampler=MatchedBatchSampler(tasks, 4)))
    assert len(loaded) == 6
    assert loaded[::2] == loaded[1::2]


@pytest.mark.parametrize(
    ("labels", "options", "message"),
    [
        (LABELS, {"micro_batches": 5}, "class 7 has 4 example"),
        (LABELS, {"micro_batches": 1}, "micro_batches is 1"),
        (LABELS, {"world_size": 3}, "world_size 3"),
        ([0, 0, 1, 1], {}, "use at most 2"),
        (np.eye(3), {}, "one label for each"),
    ],
)
def test_bad_input_is_named(labels, options, message):
    with pytest.raises(InputError, match=message):
        MatchedBatchSampler(labels, 3, **options)
