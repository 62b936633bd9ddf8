"""Independent descriptions of the formats, and inputs that hit rounding's corner cases."""

import gfloat
import ml_dtypes
import numpy as np
from gfloat import formats as gf

ML_DTYPES = {
    "bf16": ml_dtypes.bfloat16,
    "fp16": np.float16,
    "e4m3": ml_dtypes.float8_e4m3fn,
    "e5m2": ml_dtypes.float8_e5m2,
    "e4m3fnuz": ml_dtypes.float8_e4m3fnuz,
    "e5m2fnuz": ml_dtypes.float8_e5m2fnuz,
    "e4m3b11fnuz": ml_dtypes.float8_e4m3b11fnuz,
    "e4m3ieee": ml_dtypes.float8_e4m3,
    "e3m4": ml_dtypes.float8_e3m4,
    "e3m2": ml_dtypes.float6_e3m2fn,
    "e2m3": ml_dtypes.float6_e2m3fn,
    "e2m1": ml_dtypes.float4_e2m1fn,
}


def _gfloat(name, exponent, mantissa, bias, infinities):
    return gfloat.FormatInfo(
        name,
        k=1 + exponent + mantissa,
        precision=mantissa + 1,
        bias=bias,
        has_nz=infinities,
        domain=gfloat.Domain.Extended if infinities else gfloat.Domain.Finite,
        num_high_nans=2**mantissa - 1 if infinities else 0,
        has_subnormals=True,
        is_signed=True,
        is_twos_complement=False,
    )


def ieee(exponent, mantissa):
    return _gfloat("ieee", exponent, mantissa, 2 ** (exponent - 1) - 1, True)


GFLOAT = {
    "bf16": gf.format_info_bfloat16,
    "fp16": gf.format_info_binary16,
    "e4m3": gf.format_info_ocp_e4m3,
    "e5m2": gf.format_info_ocp_e5m2,
    "e3m2": gf.format_info_ocp_e3m2,
    "e2m3": gf.format_info_ocp_e2m3,
    "e2m1": gf.format_info_ocp_e2m1,
    "e4m3fnuz": _gfloat("e4m3fnuz", 4, 3, 8, False),
    "e5m2fnuz": _gfloat("e5m2fnuz", 5, 2, 16, False),
    "e4m3b11fnuz": _gfloat("e4m3b11fnuz", 4, 3, 11, False),
    "e4m3ieee": ieee(4, 3),
    **{f"m{m}": ieee(8, m) for m in range(1, 8)},
    **{f"e{e}m{m}": ieee(e, m) for e, m in [(2, 5), (3, 4), (4, 1), (6, 9), (7, 3)]},
}


def corners(info, dtype):
    """Every code, every midpoint, the overflow threshold, and the neighbours of each."""
    values = gfloat.decode_ndarray(info, np.arange(2**info.k))
    values = np.unique(np.abs(values[np.isfinite(values)]))
    values = np.append(values, 2 * values[-1] - values[-2])
    with np.errstate(over="ignore"):
        points = np.concatenate([values, (values[1:] + values[:-1]) / 2, [np.inf]]).astype(dtype)
        points = np.concatenate(
            [points, np.nextafter(points, dtype(0)), np.nextafter(points, dtype(np.inf))]
        )
    return np.concatenate([points, -points])


def random_bits(seed, dtype, size=20_000):
    raw = np.random.default_rng(seed).bytes(size * np.dtype(dtype).itemsize)
    x = np.frombuffer(raw, dtype)
    return x[~np.isnan(x)]
