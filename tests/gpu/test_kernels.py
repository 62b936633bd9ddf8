"""Every device back end against the NumPy reference, bit for bit."""

import decimal
from decimal import Decimal

import ml_dtypes
import numpy as np
import pytest
import torch

from tests.kernels.adamw_cases import assert_downcast_equals_reference, assert_equals_reference
from tests.kernels.cases import (
    EVERY_KIND,
    assert_same_bits,
    assert_same_counts,
    corners,
    trajectory,
)
from ulpfreeze import predict, quantize
from ulpfreeze.formats import get_format, get_formats
from ulpfreeze.kernels import reference, tensors
from ulpfreeze.kernels.adamw import Options
from ulpfreeze.kernels.device import eager, passes
from ulpfreeze.kernels.gather import Gather
from ulpfreeze.kernels.types import Carry, Counts, Key, Rebuild, Segments, Updates, kahan_format
from validation.speed.device import count_tensors

DTYPES = [np.float32, np.float64]
KEY = Key(2**63 + 2**31 + 5, step=7, tensor=3, offset=2**34 - 1001)
NAMES = ["bf16", "mxfp4", "fp16", "e4m3", "e4m3:scaled", "e2m1", "m22", "e10m5", "nvfp4:scaled"]
SEGMENTS = Segments.packed([1, 4500, 99, 1400], [1, 45, 33, 1400])
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def on(backend, x):
    return torch.from_numpy(np.array(x)).to(backend.device)


def check_counts(backend, updates, names, sweep=False):
    formats = get_formats(names) if names else []
    want = reference.count(updates, formats, sweep)
    assert_same_counts(backend.count(updates, formats, sweep), want)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", EVERY_KIND)
def test_rounding(backend, name, dtype):
    fmt = get_format(name)
    x = corners(fmt, dtype)
    for key in (None, KEY):
        random = None if key is None else reference.random_fractions(key, x.size)
        got = tensors.round_tensor(on(backend, x), fmt, key)
        assert_same_bits(got.cpu(), reference.round_to(x, fmt, random))


@pytest.mark.parametrize("top", [448 * 2.0**-12, 449 * 2.0**-12, 2688.0, 1e-36, 0.0])
@pytest.mark.parametrize("name", ["e4m3:scaled:saturate", "nvfp4:scaled"])
def test_tensor_scales(backend, name, top):
    x = (top * np.geomspace(1e-7, 1, 640)).astype(np.float32).reshape(10, 64)
    x[0, :2] = np.inf, np.nan
    assert_same_bits(quantize(on(backend, x), name).cpu(), reference.round_to(x, get_format(name)))


def test_rounding_equals_ml_dtypes(backend):
    x = corners(get_format("e4m3"), np.float32)
    want = x.astype(ml_dtypes.float8_e4m3fn).astype(np.float32)
    assert_same_bits(quantize(on(backend, x), "e4m3").cpu(), want)


def test_quantize_keeps_a_tensors_dtype_and_shape(backend):
    x = torch.linspace(0, 1, 12, device=backend.device).reshape(3, 4).T.requires_grad_()
    copy = x.detach().clone()
    assert torch.equal(quantize(x, "bf16"), copy.bfloat16().float())
    assert torch.equal(x, copy)
    low_precision = quantize(
        torch.tensor(0.3, dtype=torch.bfloat16, device=backend.device), "mxfp4"
    )
    assert (low_precision.dtype, low_precision.shape, low_precision.item()) == (
        torch.bfloat16,
        (),
        0.25,
    )
    assert quantize(x[:0], "mxfp4").shape == (0, 3)
    assert tensors.store(copy[:0], copy[:0], get_format("bf16")).tolist() == [0] * 5
    with pytest.raises(TypeError, match="one dtype"):
        tensors.store(copy.contiguous()[:2], copy.contiguous(), get_format("bf16"))


@pytest.mark.parametrize("rounding", ["nearest", "stochastic", "kahan"])
@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("bf16", "f4"),
        ("fp16", "f8"),
        ("e4m3:scaled", "f4"),
        ("mxfp4", "f8"),
        ("nvfp4:scaled", "f4"),
    ],
)
def test_store(backend, name, dtype, rounding, monkeypatch):
    monkeypatch.setattr(eager, "BATCH", 1 << 14)
    fmt, w = get_format(name), trajectory(dtype, size=36_000).reshape(3, -1, 75)
    old = reference.round_to(w[0], fmt)
    new, key = old + (w[1] - w[0]), KEY if rounding == "stochastic" else None
    d, old_buffer = new - old, reference.round_to(w[2] - w[1], kahan_format(fmt))
    pending = reference.round_to(old_buffer + d, kahan_format(fmt))
    random = None if key is None else reference.random_fractions(key, new.size)
    want = reference.round_to(old + pending if rounding == "kahan" else new, fmt, random)
    same = want == old
    frozen = {"nearest": same, "stochastic": d == 0, "kahan": same & (pending == old_buffer)}[
        rounding
    ]

    got, buffer = on(backend, new), on(backend, old_buffer) if rounding == "kahan" else None
    sums = tensors.store(on(backend, old), got, fmt, key, buffer)
    assert_same_bits(got.cpu(), want)
    if buffer is not None:
        assert_same_bits(
            buffer.cpu(), reference.round_to(pending - (want - old), kahan_format(fmt))
        )
    assert (sums.dtype, sums.device) == (torch.float64, backend.device)
    assert sums[:3].tolist() == [frozen.sum(), same.sum(), np.sum(d == 0)]
    d = d.astype(float)
    assert sums[3:].tolist() == pytest.approx([np.sum((want - old) * d), np.sum(d * d)], rel=1e-6)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("exponents", [(-12, 1), (-30, -10), (-152, -120), (-125, 5), (124, 128)])
def test_counts_and_sweep(backend, dtype, exponents):
    w = trajectory(dtype, exponents, steps=1, size=8192)
    check_counts(backend, Updates(w[:-1], w[1:], Segments.packed([8192])), NAMES, sweep=True)


@pytest.mark.parametrize("dtype", DTYPES)
def test_counts_of_arbitrary_bit_patterns(backend, dtype):
    x = corners(get_format("bf16"), dtype).reshape(1, -1)
    after = np.where(np.arange(x.size) % 3, np.roll(x, 5400), x)
    updates = Updates(x, after, Segments.packed([x.size], [75]))
    formats = get_formats(["bf16", "e4m3", "mxfp8", "e5m2:scaled"])
    got, want = backend.count(updates, formats, True), reference.count(updates, formats, True)
    for name in ("idle", "largest", "frozen", "sweep"):
        np.testing.assert_array_equal(getattr(got, name), getattr(want, name), err_msg=name)


def test_ragged_segments(backend):
    w = trajectory(np.float32)
    check_counts(backend, Updates(w[:-1], w[1:], SEGMENTS), ["bf16", "mxfp6", "nvfp4:scaled"])


@pytest.mark.parametrize(("adam", "dtype"), [(True, "f4"), (True, "f8"), (False, "f4")])
def test_rebuilding(backend, adam, dtype):
    w, m, v = np.random.default_rng(0).normal(0, 0.02, (3, 1, 6000)).astype(dtype)
    m[0, :3000] *= 1e-19  # whose second moments are subnormal in float32
    v[0, :3000] *= 1e-19
    state = Rebuild(m, v * v + 1e-44 if adam else None, 1e-4, 1.5, 0.0, 1e-5)
    check_counts(backend, Updates(state, w, Segments.packed([6000])), ["bf16", "e4m3:scaled"], True)


def test_sampled_segments_take_their_tensors_scale(backend):
    w = trajectory(np.float32, steps=5, size=2000)
    segments = Segments.packed([32, 7] * 50).take(np.arange(100) % 7 > 0)
    known = np.random.default_rng(0).choice(np.float32([0, 9, 3e4]), (5, len(segments)))
    check_counts(backend, Updates(w[:-1], w[1:], segments, known), ["e4m3:scaled", "mxfp4"])


@pytest.mark.parametrize("kept", [0, 16])
def test_counts_do_not_depend_on_the_slabs(backend, kept, monkeypatch, tmp_path):
    """Rows longer than a slab, segments out of order, and a read-only memory map."""
    monkeypatch.setattr(passes, "SLAB", 1024)
    monkeypatch.setattr(passes, "MAX_RESIDENT", kept)
    np.save(tmp_path / "w.npy", trajectory(np.float32, steps=1, size=4000))
    w = np.load(tmp_path / "w.npy", mmap_mode="r")
    segments = Segments.packed([2200, 1350, 5, 40], [1100, 45, 5, 8]).take(np.array([3, 0, 2, 1]))
    check_counts(backend, Updates(w[:-1], w[1:], segments), ["nvfp4:scaled"])


def test_many_steps_of_few_coordinates(backend, monkeypatch):
    monkeypatch.setattr(passes, "SLAB", 512)
    w = trajectory(np.float32, steps=300, size=5)
    check_counts(backend, Updates(w[:-1], w[1:], Segments.packed([2, 3])), ["bf16"])


def test_tensors_are_counted_on_their_device(backend, monkeypatch):
    """Uses several strips, and more tasks in a segment than `reduce_tasks` loads at once."""
    if backend.kernels is not eager:
        monkeypatch.setattr(backend.kernels, "STRIP_TILE", 4096)
        monkeypatch.setattr(backend.kernels, "STRIPS", 4)
    w, formats = trajectory(np.float32, steps=1, size=70_001), get_formats(["bf16", "mxfp4"])
    on_device, segments = on(backend, w), Segments.packed([70_001])
    got = count_tensors(on_device[:-1], on_device[1:], segments, formats)
    assert all(x.device == backend.device for x in vars(got).values())
    want = reference.count(Updates(w[:-1], w[1:], segments), formats)
    assert_same_counts(Counts(*(x.cpu().numpy() for x in vars(got).values())), want)
    with pytest.raises(IndexError, match="outside"):
        count_tensors(on_device[:-1], on_device[1:], Segments.packed([70_002]), formats)


def test_predict_gives_the_cpus_answer(backend, monkeypatch):
    rng = np.random.default_rng(0)
    steps = rng.normal(size=(12, 200)) * np.geomspace(1, 1e-5, 12)[:, None]
    w = np.cumsum(steps, axis=0).astype(np.float32)
    want = predict(w, formats=["bf16", "e4m3"])
    monkeypatch.setattr(type(backend), "on", lambda name: backend)
    got = predict(w, formats=["bf16", "e4m3"], device="cuda")
    for name in ("bf16", "e4m3"):
        assert got[name].freeze_step == want[name].freeze_step is not None
        np.testing.assert_array_equal(got[name].frozen_share, want[name].frozen_share)


@pytest.mark.parametrize("fp16", [False, True])
@pytest.mark.parametrize("kahan", [False, True])
def test_adamw_and_downcast(backend, kahan, fp16, monkeypatch):
    monkeypatch.setattr(eager, "BATCH", 1 << 14)
    assert_equals_reference(backend.device, kahan, fp16=fp16)
    assert_downcast_equals_reference(backend.device, kahan, fp16)


@pytest.mark.parametrize("betas", [(0.9, 0.999), (0.0, 0.95), (0.5, 1 - 1e-12)])
@pytest.mark.parametrize("lr_is_a_tensor", [False, True])
def test_adamws_coefficients(backend, betas, lr_is_a_tensor):
    steps, lr = np.r_[1:300, 1000:100_000:997, 2**24].astype(float), 2.0**-12 * 3
    counts = torch.tensor(steps - 1, dtype=torch.float32, device=backend.device)
    given = torch.tensor(lr, device=backend.device) if lr_is_a_tensor else lr
    got = tensors.adamw_coefficients(counts, given, Options(-0.5, *betas, 1e-8, 0.1))
    with decimal.localcontext(prec=50):
        first, second = ([float(1 - Decimal(b) ** int(n)) for n in steps] for b in betas)
    constants = [-0.5, betas[0], 1 - betas[0], betas[1], 1 - betas[1], 1 - 0.1 * lr, 1e-8]
    want = np.broadcast_arrays(*constants, lr / np.array(first), np.array(second) ** -0.5, steps)
    np.testing.assert_array_equal(got.cpu(), np.array(want, np.float32).T)
    np.testing.assert_array_equal(counts.cpu(), steps)


@pytest.mark.parametrize("rounding", ["stochastic", "kahan"])
@pytest.mark.parametrize("name", ["bf16", "nvfp4:scaled"])
def test_storing_tensors_together_equals_storing_each_alone(backend, name, rounding):
    fmt, steps, wanted = get_format(name), [], []
    for i, shape in enumerate([(), (7, 45), (0,), (3000,)]):
        w = (trajectory(np.float32)[:, : int(np.prod(shape))] * 4**i).reshape(3, *shape)
        old = np.array(reference.round_to(w[0], fmt))
        new, key = np.array(old + (w[1] - w[0])), KEY._replace(tensor=i, offset=5 * i)
        key, buffer = (None, np.zeros_like(old)) if rounding == "kahan" else (key, None)
        got, old_buffer = on(backend, new), None if buffer is None else on(backend, buffer)
        steps.append(passes.Stored(got, got, on(backend, old), old_buffer, key))
        wanted.append((new, reference.store(old, new, fmt, key, buffer)))
    for step, sums, (new, want) in zip(steps, tensors.store_all(steps, fmt), wanted, strict=True):
        assert_same_bits(step.out.cpu(), new)
        np.testing.assert_allclose(sums.cpu(), want, rtol=1e-6)


@pytest.mark.parametrize("rounding", [None, "nearest", "stochastic", "kahan"])
@pytest.mark.parametrize(
    ("name", "dtype"),
    [("bf16", np.float32), ("e4m3:scaled", np.float64), ("nvfp4:scaled", np.float32)],
)
def test_carried_replay(backend, name, dtype, rounding, monkeypatch):
    monkeypatch.setattr(eager, "BATCH", 1 << 12)
    w, fmt = trajectory(dtype, steps=3), get_format(name)
    known = np.random.default_rng(0).choice([0.0, 40.0], (3, len(SEGMENTS)))
    results = []
    for implementation in (backend, reference):
        carry = Carry(w[0], rounding, seed=2**63 + 3, tensor=2) if rounding else None
        implementation.replay(Updates(w[:1], w[1:2], SEGMENTS, known[:1]), fmt, carry)
        sums = implementation.replay(Updates(w[1:-1], w[2:], SEGMENTS, known[1:]), fmt, carry)
        results.append((sums, carry))
    (got, carry), (want, wanted) = results
    np.testing.assert_array_equal(got.frozen, want.frozen)
    for what, values in vars(got).items():
        np.testing.assert_allclose(values, getattr(want, what), 1e-5, 1e-6, err_msg=what)
    if rounding:
        assert carry.stored.device == backend.device
        assert_same_bits(carry.stored.cpu(), wanted.stored)


def test_gathering_equals_indexing(backend):
    x = torch.randn(4, 6, 500, device=backend.device)
    like = [x, x.permute(2, 0, 1), x.bfloat16(), x[0, 0, 0], x[0, :, ::7], x.half(), x, x[:0]]
    chosen = np.arange(5, 12_000, 37)
    positions = [chosen, chosen, chosen, None, None, None, chosen, None]
    want = [
        t.flatten()[... if at is None else at].float()
        for t, at in zip(like, positions, strict=True)
    ]
    want[6].zero_()
    got = Gather(like, positions, torch.float32)([*like[:6], None, like[7]])
    assert torch.equal(got, torch.cat(want))
