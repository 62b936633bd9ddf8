import math

import numpy as np
import pytest
import torch

from tests.optim.gaf.helpers import brute_force, filtered, flat, offer, zeros
from ulpfreeze.errors import InputError
from ulpfreeze.optim import GAF, agreement


@pytest.mark.parametrize("metric", ["cosine", "sign", "l2"])
@pytest.mark.parametrize(
    ("blocks", "edges"), [(1, []), (3, [11, 22]), ("tensor", [15, 16, 23])], ids=str
)
def test_matches_brute_force(metric, blocks, edges, monkeypatch):
    monkeypatch.setattr(agreement, "MAX_PIECE_SIZE", 4)
    rng, outcomes = np.random.default_rng(0), set()
    for _ in range(30):
        vectors, params = rng.normal(size=(rng.integers(2, 7), 31)), zeros(torch.float64)
        gaf = GAF(torch.optim.SGD(params, lr=1), 0.93, metric=metric, blocks=blocks)
        for vector in vectors:
            offer(gaf, params, vector)
        parts = [brute_force(part, 0.93, metric) for part in np.split(vectors, edges, axis=1)]
        mean = np.concatenate([mean for mean, _ in parts])
        outcomes.add(mean.all())
        assert gaf.step() == mean.any()
        np.testing.assert_allclose(-flat(params), mean, atol=1e-14)
        distances = np.transpose([distances for _, distances in parts])
        np.testing.assert_allclose(gaf.distances.reshape(distances.shape), distances, atol=1e-12)
    assert outcomes == {True, False}


def test_each_gradient_is_compared_with_the_running_sum():
    # The third is at a right angle to the first, and agrees only with the sum of two.
    mean, _, _ = filtered([[3.0, 0.0], [3.0, 3.0], [0.0, 6.0], [-9.0, -9.0]], threshold=0.6)
    assert mean == [2.0, 3.0]


@pytest.mark.parametrize("metric", ["cosine", "sign", "l2"])
@pytest.mark.parametrize("bad", [math.nan, math.inf])
@pytest.mark.parametrize("place", [0, 1, 2])
def test_a_non_finite_gradient_is_dropped_whole_even_as_the_pivot(metric, bad, place):
    vectors = [[1.0, 2.0], [3.0, 4.0]]
    vectors.insert(place, [9.0, bad])
    mean, _, gaf = filtered(vectors, threshold=2, metric=metric, blocks=2)
    assert mean == [2.0, 3.0]
    assert np.isnan(gaf.distances).all(axis=1).sum() == 1


@pytest.mark.parametrize("first", [1.0, math.nan])
def test_one_finite_gradient_or_none_is_no_agreement(first):
    assert filtered([[first], [math.nan]], threshold=2)[:2] == ([0.0], False)


@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_squares_outside_float32_do_no_harm(scale):
    _, stepped, gaf = filtered([[scale, 0.0], [scale, scale]])
    assert stepped
    assert gaf.distances == pytest.approx([1 - 0.5**0.5])


def test_the_ends_of_the_threshold_are_included():
    vector = np.random.default_rng(0).normal(size=1000)
    assert filtered([vector, vector], threshold=0)[1]
    assert filtered([vector, -3 * vector], threshold=2)[1]


def test_zeros_are_at_distance_one():
    assert filtered([[0.0], [4.0]], threshold=0.999)[:2] == ([0.0], False)
    assert filtered([[0.0], [4.0]], threshold=1)[:2] == ([2.0], True)


def test_bf16_gradients_are_summed_in_float32():
    # In bf16, 256 + 1 is 256, and the mean would be 2.
    mean, _, _ = filtered([[256.0]] + [[1.0]] * 127, dtype=torch.bfloat16)
    assert mean == [torch.tensor(383 / 128).bfloat16().item()]


def test_missing_gradients_count_as_zeros_and_stay_missing():
    both, one, refused, never = params = [torch.ones(1, requires_grad=True) for _ in range(4)]
    gaf = GAF(torch.optim.SGD(params, lr=1))
    for loss in (both * 2, both * 4 + one, -both * 9 + refused):
        loss.backward()
        gaf.accumulate()
    assert gaf.combine()
    assert (both.grad.item(), one.grad.item(), refused.grad, never.grad) == (3, 0.5, None, None)


def test_a_tensor_that_disagrees_keeps_its_state():
    a, b = params = [torch.ones(1, requires_grad=True) for _ in range(2)]
    gaf = GAF(torch.optim.AdamW(params), blocks="tensor")
    offer(gaf, params, [1.0, 1.0])
    offer(gaf, params, [1.0, -1.0])
    assert gaf.step()
    assert a < 1 == b
    assert len(gaf.state) == 1


def test_a_random_pivot_is_seeded_and_goes_first():
    def pivots(seed):
        w = torch.zeros(1, requires_grad=True)
        gaf, found = GAF(torch.optim.SGD([w], lr=1), pivot="random", seed=seed), []
        for _ in range(30):
            first, *rest = ordered = gaf.order([1.0, 2.0, 3.0])
            assert rest == [x for x in (1.0, 2.0, 3.0) if x != first]
            for value in ordered:
                offer(gaf, [w], [value])
            gaf.step()
            found.append(first)
        return found

    assert pivots(0) == pivots(0) != pivots(1)
    assert set(pivots(0)) == {1, 2, 3}
    with pytest.raises(InputError, match=r"gaf\.order"):
        filtered([[1.0], [1.0]], pivot="random")


@pytest.mark.parametrize(
    "options",
    [{"threshold": tau} for tau in (-0.1, 2.1, math.nan, "1", None)]
    + [{"pivot": "last"}, {"metric": "l1"}, {"blocks": 0}, {"max_norm": 0}, {"seed": -1}],
    ids=str,
)
def test_bad_options_are_named(options):
    with pytest.raises(InputError, match=next(iter(options))):
        GAF(torch.optim.SGD(zeros(), lr=1), **options)


def test_a_step_too_early_is_refused_and_loses_nothing():
    w = torch.zeros(1, requires_grad=True)
    gaf = GAF(torch.optim.SGD([w], lr=1))
    for count in (0, 1):
        with pytest.raises(InputError, match=f"has {count} micro-batch gradient"):
            gaf.step()
        offer(gaf, [w], [3.0])
    w.grad = torch.tensor([6.0])
    with pytest.raises(InputError, match="never compared"):
        gaf.step()
    assert w == 0
    gaf.accumulate()
    assert gaf.step()
    assert w == -4


def test_sparse_gradients_are_refused_and_kept():
    embedding = torch.nn.Embedding(4, 2, sparse=True)
    gaf = GAF(torch.optim.SGD(embedding.parameters(), lr=1))
    embedding(torch.tensor([1])).sum().backward()
    with pytest.raises(InputError, match="sparse=False"):
        gaf.accumulate()
    assert embedding.weight.grad is not None


def test_the_distance_of_large_gradients_is_accurate_under_autocast():
    rng = np.random.default_rng(0)
    vectors = (rng.normal(size=(2, 3_000_000)) + 0.2).astype(np.float32)
    w = torch.zeros(vectors.shape[1], requires_grad=True)
    gaf = GAF(torch.optim.SGD([w], lr=1))
    with torch.autocast("cpu"):
        for vector in vectors:
            offer(gaf, [w], vector)
        gaf.step()
    expected = brute_force(vectors.astype(np.float64), 1, "cosine")[1]
    assert gaf.distances == pytest.approx(expected, abs=1e-5)


def test_a_micro_batch_with_no_gradient_at_all_counts_as_zeros():
    w = torch.zeros(1, requires_grad=True)
    gaf = GAF(torch.optim.SGD([w], lr=1), 2)
    gaf.accumulate()
    offer(gaf, [w], [4.0])
    assert gaf.step()
    assert (w.item(), gaf.history) == (-2, [1])
