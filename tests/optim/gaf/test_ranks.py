import math

import numpy as np
import pytest
import torch
from torch.nn.parallel import DistributedDataParallel

from tests.optim.gaf.helpers import batches, flat, gaf_step, network
from ulpfreeze.errors import InputError
from ulpfreeze.optim import GAF
from validation.processes import as_ranks

pytestmark = pytest.mark.slow

VARIANTS = [
    {"threshold": 0.7},
    {"metric": "sign", "blocks": "tensor"},
    {"metric": "l2", "blocks": 3},
]


def train(rank, size, rounds, options):
    """Train as `rank` under DDP, or for None as one process that sees every micro-batch."""
    model = network()
    wrapped = model if rank is None else DistributedDataParallel(model)
    gaf = GAF(torch.optim.AdamW(model.parameters(), 0.01), model=wrapped, **options)
    steps = batches(12, size * rounds)
    steps[3][0][0].fill_(math.nan)
    stepped = [
        gaf_step(wrapped, gaf, micro if rank is None else micro[rank::size]) for micro in steps
    ]
    return flat(model.parameters()), stepped, gaf.history


def uneven(rank):
    """Use gradients that only one rank has, or no rank; then random pivots with unequal seeds."""
    shared, on_one_rank, _ = params = [torch.zeros(n, requires_grad=True) for n in (3, 1, 3)]
    gaf = GAF(torch.optim.SGD(params, lr=1), pivot="random", seed=rank)
    (shared * 4 + on_one_rank * 3 if rank == 1 else shared).sum().backward()
    gaf.accumulate()
    gaf.combine()
    grads, distances = [None if p.grad is None else p.grad.tolist() for p in params], set()
    for _ in range(12):
        gaf.step()
        (shared[0] + rank * shared[1]).backward()
        gaf.accumulate()
        gaf.combine()
        distances.add(round(gaf.distances[0], 3))
    return grads, distances, shared.tolist()


def averaged_by_ddp(rank, size):
    model = DistributedDataParallel(network())
    gaf, micro = GAF(torch.optim.SGD(model.parameters(), 1)), batches(1, size)[0][rank]
    with pytest.raises(InputError, match="exactly the same gradient"):
        gaf_step(model, gaf, [micro])
    return torch.equal(flat(model.parameters()), flat(network().parameters()))


def everything(rank, size):
    runs = [train(rank, size, rounds, options) for options in VARIANTS for rounds in (1, 2)]
    return {"runs": runs, "uneven": uneven(rank), "unchanged": averaged_by_ddp(rank, size)}


@pytest.fixture(scope="module", params=[2, 3])
def ranks(request):
    return as_ranks(request.param, everything, request.param)


def test_every_rank_equals_one_process(ranks):
    alone = [train(None, len(ranks), rounds, options) for options in VARIANTS for rounds in (1, 2)]
    assert set(alone[0][1]) == {True, False}
    for rank in ranks:
        for (weights, stepped, history), expected in zip(rank["runs"], alone, strict=True):
            assert torch.equal(weights, expected[0])
            assert stepped == expected[1]
            np.testing.assert_allclose(history, expected[2], atol=1e-6)


def test_missing_gradients_and_random_pivots_agree_across_ranks(ranks):
    assert all(rank["uneven"] == ranks[0]["uneven"] for rank in ranks)
    (grads, distances, _), size = ranks[0]["uneven"], len(ranks)
    assert grads == [[(size + 3) / size] * 3, [9 / size], None]
    assert len(distances) == size - 1  # with three ranks, the first pair depends on the pivot


def test_gradients_that_ddp_has_averaged_are_refused(ranks):
    assert all(rank["unchanged"] for rank in ranks)
