import ml_dtypes
import numba
import numpy as np
import pytest

from tests.kernels.cases import assert_same_bits, assert_same_counts, awkward_steps
from ulpfreeze.formats import get_format, get_formats
from ulpfreeze.kernels import cpu, reference
from ulpfreeze.kernels.types import Carry, Key, Rebuild, Segments, Updates, kahan_format

NAMES = ["bf16", "mxfp4", "fp16", "e4m3", "e4m3:scaled", "e2m1", "m22", "fp32", "e10m5", "nvfp4"]
SEGMENTS = Segments.packed([1, 4500, 99, 1400], [1, 45, 33, 1400])
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("exponents", [(-12, 3), (-30, -10), (-149, -100), (-125, 5), (90, 127)])
def test_counts_and_sweep_equal_the_reference(dtype, exponents):
    w = awkward_steps(0, dtype, exponents=exponents)
    updates, formats = Updates(w[:-1], w[1:], SEGMENTS), get_formats([*NAMES, "fp16:nosub"])
    assert_same_counts(cpu.count(updates, formats, True), reference.count(updates, formats, True))


def test_the_reference_counts_as_ml_dtypes_does():
    w = awkward_steps(1, np.float32)
    q = w[:-1].astype(ml_dtypes.bfloat16).astype(np.float32)
    frozen = (q + np.diff(w, axis=0)).astype(ml_dtypes.bfloat16) == q
    counts = reference.count(Updates(w[:-1], w[1:], Segments.packed([6000])), get_formats("bf16"))
    assert counts.frozen.ravel().tolist() == frozen.sum(axis=1).tolist()


@pytest.mark.parametrize("size", [400_000, 5])
def test_counts_do_not_depend_on_the_number_of_threads(size, monkeypatch):
    w = awkward_steps(2, np.float32, steps=2 if size > 5 else 40, size=size)
    w = np.tile(w, (1 if size > 5 else 3000, 1))
    updates = Updates(w[:-1], w[1:], Segments.packed([size], [5]))
    results = []
    for threads in (1, 3):
        monkeypatch.setattr(numba.config, "NUMBA_NUM_THREADS", threads)
        results.append(vars(cpu.count(updates, get_formats(["bf16", "mxfp8"]), True)))
    np.testing.assert_equal(*results)


def test_sweep_on_many_awkward_coordinates():
    w = awkward_steps(3, np.float32, steps=1, size=200_000)
    updates = Updates(w[:-1], w[1:], Segments.packed([200_000]))
    assert_same_counts(cpu.count(updates, [], True), reference.count(updates, [], True))


@pytest.mark.parametrize("adam", [True, False])
def test_rebuilding_in_the_pass_equals_rebuilding_first(adam):
    w, m, v = np.random.default_rng(0).normal(0, 0.02, (3, 1, 6000)).astype(np.float32)
    updates = Updates(Rebuild(m, v * v if adam else None, 1e-4, 1.5, 1e-8, 1e-5), w, SEGMENTS)
    formats = get_formats(["bf16", "e4m3:scaled"])
    assert_same_counts(cpu.count(updates, formats, True), reference.count(updates, formats, True))


def plain_step(q, d, buffer, fmt, rounding, key):
    if rounding == "kahan":
        buffer = reference.round_to(buffer + d, kahan_format(fmt))
        new = reference.round_to(q + buffer, fmt)
        return new, reference.round_to(buffer - (new - q), kahan_format(fmt))
    random = reference.random_fractions(key, q.size) if rounding == "stochastic" else None
    return reference.round_to(q + d, fmt, random), buffer


def walk(dtype):
    steps = np.random.default_rng(5).normal(size=(9, 500, 75))
    steps[1:] *= np.geomspace(1e-4, 0.3, 75)
    return np.cumsum(steps, axis=0).astype(dtype)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("rounding", ["nearest", "stochastic", "kahan"])
@pytest.mark.parametrize("name", ["bf16", "e5m2", "e2m1:scaled", "mxfp6", "nvfp4:scaled"])
@pytest.mark.parametrize("backend", [reference, cpu], ids=["reference", "numba"])
def test_carried_replay_equals_a_plain_loop(backend, name, rounding, dtype):
    w, fmt = walk(dtype), get_format(name)
    flat, segments = w.reshape(9, -1), Segments.packed([w[0].size], [75])
    carry = Carry(flat[0], rounding, seed=3, tensor=2)
    backend.replay(Updates(flat[:3], flat[1:4], segments), fmt, carry)
    got = backend.replay(Updates(flat[3:-1], flat[4:], segments), fmt, carry)

    q, buffer, unmoved = reference.round_to(w[0], fmt), np.zeros_like(w[0]), True
    for t, d in enumerate(np.diff(w, axis=0), 1):
        old = q
        q, buffer = plain_step(q, d, buffer, fmt, rounding, Key(3, t, 2))
        unmoved = unmoved & (q == old)
    assert_same_bits(carry.stored, q.ravel())
    # Expected values lie within four standard deviations of a draw.
    slack = 2 * q.size**0.5 if rounding == "stochastic" and not fmt.block else 0
    assert abs(got.unchanged[-1, 0] - np.sum(q == old)) <= slack
    assert abs(got.never_moved[-1, 0] - unmoved.sum()) <= slack
    assert got.noise[-1, 0] == pytest.approx(np.sum((q - old - d) ** 2), rel=1e-4)
    assert got.drift[-1, 0] == pytest.approx(np.sum((q - w[-1]) ** 2), rel=1e-4)


@pytest.mark.parametrize("rounding", ["nearest", "stochastic", "kahan"])
@pytest.mark.parametrize("name", ["bf16", "e4m3:scaled", "mxfp4"])
@pytest.mark.parametrize("backend", [reference, cpu], ids=["reference", "numba"])
def test_store_equals_a_plain_step(backend, name, rounding):
    w, fmt, key = walk(np.float32), get_format(name), Key(1, 2, 3, 5)
    old = reference.round_to(w[0], fmt)
    new = old + (w[1] - w[0])
    d, buffer = new - old, reference.round_to(w[2] - w[1], get_format("bf16"))
    want, want_buffer = plain_step(old, d, buffer, fmt, rounding, key)
    if rounding != "kahan":  # old + d need not give `new` back
        random = reference.random_fractions(key, new.size) if rounding == "stochastic" else None
        want = reference.round_to(new, fmt, random)
    sums = backend.store(
        old,
        new,
        fmt,
        key if rounding == "stochastic" else None,
        buffer if rounding == "kahan" else None,
    )
    assert_same_bits(new, want)
    assert_same_bits(buffer, want_buffer)
    assert list(sums[1:3]) == [np.sum(want == old), np.sum(d == 0)]
    assert sums[3:] == pytest.approx([np.sum((want - old) * d), np.sum(d * d)], rel=1e-4)


@pytest.mark.parametrize("rounding", [None, "nearest", "stochastic", "kahan"])
@pytest.mark.parametrize("name", ["bf16", "e5m2", "e2m1", "e4m3:scaled", "mxfp6", "nvfp4:scaled"])
def test_every_sum_of_a_replay_equals_the_reference(name, rounding):
    w, fmt = walk(np.float32).reshape(9, -1)[:, :6000], get_format(name)
    tensor_max = np.random.default_rng(0).choice([0.0, 40.0], (8, len(SEGMENTS)))
    results = []
    for backend in (cpu, reference):
        carry = Carry(w[0], rounding, seed=3, tensor=2) if rounding else None
        backend.replay(Updates(w[:3], w[1:4], SEGMENTS, tensor_max[:3]), fmt, carry)
        sums = backend.replay(Updates(w[3:-1], w[4:], SEGMENTS, tensor_max[3:]), fmt, carry)
        results.append((sums, carry))
    (got, got_carry), (want, want_carry) = results
    np.testing.assert_array_equal(got.frozen, want.frozen)
    for what, values in vars(got).items():
        np.testing.assert_allclose(values, getattr(want, what), 1e-5, 1e-9, err_msg=what)
    if rounding:
        assert_same_bits(got_carry.stored, want_carry.stored)
        assert_same_bits(got_carry.extra, want_carry.extra)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("exponents", [(-12, 3), (-45, 40), (-149, 3)])
def test_whole_blocks_equal_the_reference(dtype, exponents):
    w = awkward_steps(4, dtype, size=70_400, exponents=exponents)
    w[:, 64:128] = 0
    updates = Updates(w[:-1], w[1:], Segments.packed([70_000 - 16, 416], [32, 16]))
    formats = get_formats(["mxfp8", "mxfp8_e5m2", "mxfp4", "nvfp4", "nvfp4:scaled", "fp16:scaled"])
    assert_same_counts(cpu.count(updates, formats), reference.count(updates, formats))


def test_a_peak_at_the_edge_of_a_scale():
    """The weights before, the weights after and q + d each need a different scale."""
    rng = np.random.default_rng(0)
    w = rng.normal(0, 2.0**-8, (40, 20, 300)).astype(np.float32)
    w[..., 0] = 448 * rng.choice([0.49, 0.99, 1, 1.01, 1.03], (40, 20))
    w = w.reshape(40, -1)
    updates = Updates(w[:-1], w[1:], Segments.packed([300] * 20))
    formats = get_formats("e4m3:scaled")
    assert_same_counts(cpu.count(updates, formats), reference.count(updates, formats))


@pytest.mark.parametrize("call", [lambda u, fmt: cpu.count(u, [fmt]), cpu.replay])
def test_a_segment_past_the_arrays_is_refused(call):
    w = np.ones((2, 10), np.float32)
    with pytest.raises(IndexError, match="outside the 10"):
        call(Updates(w[:1], w[1:], Segments.packed([4, 7])), get_format("bf16"))
