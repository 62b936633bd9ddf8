"""Real rounding, by gfloat and ml_dtypes. Nothing here comes from ulpfreeze."""

import gfloat
import gfloat.formats as known
import ml_dtypes
import numpy as np

GFLOAT = {
    "fp32": known.format_info_binary32,
    "bf16": known.format_info_bfloat16,
    "fp16": known.format_info_binary16,
    "e4m3": known.format_info_ocp_e4m3,
    "e5m2": known.format_info_ocp_e5m2,
    "e3m2": known.format_info_ocp_e3m2,
    "e2m1": known.format_info_ocp_e2m1,
}
DTYPES = {
    "bf16": ml_dtypes.bfloat16,
    "fp16": np.float16,
    "e4m3": ml_dtypes.float8_e4m3fn,
    "e5m2": ml_dtypes.float8_e5m2,
    "e4m3fnuz": ml_dtypes.float8_e4m3fnuz,
    "e3m2": ml_dtypes.float6_e3m2fn,
    "e2m1": ml_dtypes.float4_e2m1fn,
}
SMALL = ["e4m3", "e4m3:saturate", "e5m2", "e5m2:nosub", "e4m3fnuz", "e3m2", "e2m1"]


def nearest(x, fmt):
    x = np.asarray(x, np.float64)
    name, _, option = fmt.partition(":")
    if name not in GFLOAT:
        return x.astype(DTYPES[name]).astype(np.float64)
    saturate = option == "saturate" or name in ("e3m2", "e2m1")
    with np.errstate(all="ignore"):
        q = gfloat.round_ndarray(GFLOAT[name], np.atleast_1d(x), sat=saturate).reshape(x.shape)
    if option == "nosub":
        normal = GFLOAT[name].smallest_normal
        q = np.where(abs(x) < normal, np.sign(x) * normal * (abs(x) > normal / 2), q)
    return q


def stochastic(x, fmt, draws, bits):
    """Add `bits` random bits below the mantissa, and truncate."""
    x, draws = np.broadcast_arrays(np.asarray(x, np.float64), draws)
    mode = gfloat.RoundMode.StochasticFastest
    return gfloat.round_ndarray(GFLOAT[fmt], x, mode, sat=True, srbits=draws, srnumbits=bits)


def every_value(fmt):
    dtype = np.dtype(DTYPES[fmt.partition(":")[0]])
    codes = np.arange(2 ** ml_dtypes.finfo(dtype).bits, dtype=f"u{dtype.itemsize}")
    with np.errstate(invalid="ignore"):
        values = codes.view(dtype).astype(np.float64)
    return np.unique(nearest(values[np.isfinite(values)], fmt))


def stays(q, update, fmt):
    return nearest(q + update, fmt) == q
