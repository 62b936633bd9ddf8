"""Inputs that hit rounding's corner cases. None needs gfloat, which GPU machines may lack."""

import numpy as np

from ulpfreeze.formats import FORMATS

EVERY_KIND = [
    *FORMATS,
    *("m1", "m22", "e11m52", "e11m30:nan", "e10m5", "e5m30:saturate", "e8m30:saturate"),
    *("fp16:nosub", "bf16:nosub", "e4m3:scaled", "e5m2:scaled:saturate", "nvfp4:scaled"),
]


def assert_same_bits(got, want):
    got, want = np.asarray(got), np.asarray(want)
    np.testing.assert_array_equal(got, want, strict=True)
    np.testing.assert_array_equal(np.signbit(got)[got == 0], np.signbit(want)[want == 0])


def assert_same_counts(got, want):
    for exact in ("idle", "largest", "frozen", "sweep"):
        np.testing.assert_array_equal(getattr(got, exact), getattr(want, exact), err_msg=exact)
    np.testing.assert_allclose(got.intended, want.intended, rtol=1e-5)
    # `applied` is only ever used as a share of `intended`.
    intended = np.where(want.intended > 0, want.intended, 1)[..., None]
    np.testing.assert_allclose(got.applied / intended, want.applied / intended, 1e-5, 1e-6)


def tie_prone_floats(rng, size, low, high):
    """Return floats of every mantissa length, so with many ties, powers of two and all-ones."""
    length = 2.0 ** rng.integers(0, 26, size)
    mantissa = 1 + np.floor(rng.random(size) * length) / length
    mantissa = np.where(rng.random(size) < 0.2, 2 - 1 / length, mantissa)
    return np.ldexp(mantissa * rng.choice([-1, 1], size), rng.integers(low, high, size))


def corners(fmt, dtype):
    """Return rows of 75: ties and their neighbours across the format's range, and random bits."""
    rng, info = np.random.default_rng(0), np.finfo(dtype)
    lowest = max(fmt.min_exponent - fmt.mantissa_bits, info.minexp - info.nmant)
    ranges = [
        (lowest - 28, lowest + 4),
        (lowest - 2, lowest + fmt.mantissa_bits + 3),
        (lowest, fmt.max_exponent + 1),
        (fmt.max_exponent - 1, fmt.max_exponent + 2),
        (info.minexp - info.nmant, info.minexp + 3),
        (info.maxexp - 3, info.maxexp),
    ]
    with np.errstate(all="ignore"):
        x = np.concatenate([tie_prone_floats(rng, 900, *span) for span in ranges]).astype(dtype)
        x = np.concatenate([x, np.nextafter(x, dtype(0)), np.nextafter(x, dtype(np.inf))])
        x[::97] = np.resize([0.0, -0.0, np.inf, -np.inf, np.nan, fmt.largest], len(x[::97]))
    raw = np.frombuffer(rng.bytes(3000 * info.bits // 8), dtype)
    return np.concatenate([x, raw]).reshape(-1, 75)


def trajectory(dtype, exponents=(-12, 3), steps=2, size=6000):
    """Return weights over some steps, with many powers of two, ties, zeros and zero updates."""
    rng = np.random.default_rng(1)
    with np.errstate(all="ignore"):
        rows = [(tie_prone_floats(rng, size, *exponents) * (rng.random(size) > 0.02)).astype(dtype)]
        for _ in range(steps):
            d = np.ldexp(tie_prone_floats(rng, size, -27, 1), np.frexp(rows[-1])[1])
            d = np.where((rows[-1] == 0) | (rng.random(size) < 0.05), 0, d)
            row = (rows[-1] + d).astype(dtype)
            row[::50] = tie_prone_floats(rng, len(row[::50]), *exponents)
            rows.append(np.where(np.isfinite(row - rows[-1]), row, rows[-1]))
    return np.stack(rows)


def awkward_steps(seed, dtype, steps=3, size=6000, exponents=(-12, 3)):
    """Like `trajectory`, but seeded, and without its occasional jumps to an unrelated value."""
    rng = np.random.default_rng(seed)

    def tie_prone(low, high):
        length = 2.0 ** rng.integers(0, 24, size)
        mantissa = 1 + np.floor(rng.random(size) * length) / length
        mantissa = np.where(rng.random(size) < 0.2, 2 - 1 / length, mantissa)
        return mantissa * rng.choice([-1, 1], size) * 2.0 ** rng.integers(low, high, size)

    rows = [(tie_prone(*exponents) * (rng.random(size) > 0.02)).astype(dtype)]
    for _ in range(steps):
        scale = 2.0 ** np.frexp(rows[-1])[1].astype(float)
        with np.errstate(over="ignore"):
            row = (rows[-1] + tie_prone(-26, 1) * scale * (rng.random(size) > 0.05)).astype(dtype)
            rows.append(np.where(np.isfinite(row - rows[-1]), row, rows[-1]))
    return np.stack(rows)
