import gfloat
import ml_dtypes
import numpy as np
import pytest
import torch
from gfloat import formats as gf

from tests.kernels.cases import assert_same_bits
from tests.kernels.oracles import GFLOAT, ML_DTYPES, corners, ieee, random_bits
from ulpfreeze import InputError, get_format, quantize
from ulpfreeze.formats import FORMATS
from ulpfreeze.kernels import cpu, reference
from ulpfreeze.kernels.types import Key

DTYPES = [np.float32, np.float64]
EVERY_KIND = [*FORMATS, "m1", "m22", "e11m30", "fp16:nosub", "e4m3:scaled", "nvfp4:scaled"]
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def check(x, name, want):
    assert_same_bits(quantize(x, name), want.astype(x.dtype))
    assert_same_bits(reference.round_array(x, get_format(name)), want.astype(x.dtype))


@pytest.mark.parametrize("name", ML_DTYPES)
def test_equals_ml_dtypes(name):
    x = np.concatenate([corners(GFLOAT[name], np.float32), random_bits(0, np.float32)])
    check(x, name, x.astype(ML_DTYPES[name]))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", GFLOAT)
def test_equals_gfloat(name, dtype):
    x = np.concatenate([corners(GFLOAT[name], dtype), random_bits(1, dtype)])
    as_float64 = x.astype(float)
    check(x, f"{name}:saturate", gfloat.round_ndarray(GFLOAT[name], as_float64, sat=True))
    if get_format(name).specials != "none":
        check(x, name, gfloat.round_ndarray(GFLOAT[name], as_float64))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [*((8, m) for m in range(8, 24)), (5, 23), (10, 12), (9, 40)])
def test_long_formats_equal_gfloat(shape, dtype):
    x = random_bits(2, dtype, 4000)
    ties = gfloat.round_ndarray(ieee(shape[0], shape[1] + 1), x.astype(float)).astype(dtype)
    x = np.concatenate([x, ties, random_bits(3, np.float32, 4000).astype(dtype)])
    check(x, "e{}m{}".format(*shape), gfloat.round_ndarray(ieee(*shape), x.astype(float)))


@pytest.mark.parametrize("name", EVERY_KIND)
@pytest.mark.parametrize("rounding", ["nearest", "stochastic"])
def test_nan_survives(name, rounding):
    payloads = np.array([0x7FC00000, 0x7F800001, 0xFFFFFFFF], np.uint32).view(np.float32)
    assert np.isnan(quantize(payloads, name, rounding)).all()


@pytest.mark.parametrize("name", ["bf16", "fp16", "e5m2", "m3", "mxfp4"])
def test_infinities_survive_stochastic_rounding(name):
    x = np.tile(np.float32([np.inf, -np.inf]), 100)
    assert_same_bits(quantize(x, name, "stochastic"), x)


def test_without_subnormals_tiny_values_round_to_zero_or_the_smallest_normal():
    x = np.array([0.4, 0.5, 0.6, -0.9]) * 2.0**-14
    assert list(quantize(x, "fp16:nosub") * 2**14) == [0, 0, 1, -1]


@pytest.mark.parametrize("top", [448 * 2.0**-12, 449 * 2.0**-12, 3e7])
def test_tensor_scale_is_the_smallest_power_of_two_that_fits(top):
    x = (top * np.geomspace(1e-7, 1, 500)).astype(np.float32)
    scale = next(2.0**e for e in range(-40, 40) if x.max() / 2.0**e <= 448)
    check(x, "e4m3:scaled", (x / scale).astype(ml_dtypes.float8_e4m3fn).astype(float) * scale)


@pytest.mark.parametrize(
    ("name", "info"),
    [
        ("mxfp8", gf.format_info_mxfp8_e4m3),
        ("mxfp8_e5m2", gf.format_info_mxfp8_e5m2),
        ("mxfp6", gf.format_info_mxfp6_e2m3),
        ("mxfp6_e3m2", gf.format_info_mxfp6_e3m2),
        ("mxfp4", gf.format_info_mxfp4_e2m1),
    ],
)
def test_mx_equals_gfloat(name, info):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(20, 32)) * 10.0 ** rng.integers(-42, 30, (20, 1))
    x = x.astype(ml_dtypes.bfloat16).astype(np.float32)  # short mantissas make ties
    x[0] = 0
    want = [gfloat.quantize_block(info, b.astype(float), gfloat.compute_scale_amax) for b in x]
    check(x.reshape(10, 64), name, np.reshape(want, (10, 64)))


@pytest.mark.parametrize("name", ["mxfp8", "mxfp6", "mxfp6_e3m2", "mxfp4", "nvfp4"])
def test_block_formats_equal_torchao(name):
    mx = pytest.importorskip("torchao.prototype.mx_formats.mx_tensor")
    nv = pytest.importorskip("torchao.prototype.mx_formats.nvfp4_tensor")
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(128, 128, generator=generator) * torch.logspace(-3, 3, 128)[:, None]
    x[::2] = x[::2].bfloat16().float()
    if name == "nvfp4":
        theirs = nv.NVFP4Tensor.to_nvfp4(x)
    else:
        element = {
            "mxfp8": torch.float8_e4m3fn,
            "mxfp6": "fp6_e2m3",
            "mxfp6_e3m2": "fp6_e3m2",
            "mxfp4": torch.float4_e2m1fn_x2,
        }
        theirs = mx.MXTensor.to_mx(x, element[name], 32)
    assert torch.equal(quantize(x, name), theirs.dequantize(torch.float32))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", EVERY_KIND)
def test_numba_equals_reference_on_ragged_rows(name, dtype):
    rng = np.random.default_rng(4)
    x = (rng.normal(size=(1000, 75)) * 10.0 ** rng.integers(-9, 4, (1000, 1))).astype(dtype)
    x[3, 5], x[4, 70] = np.inf, np.nan
    fmt, key = get_format(name), Key(2**63 + 5, step=7, tensor=3, offset=2**34 + 3)
    assert_same_bits(cpu.round_array(x, fmt), reference.round_to(x, fmt))
    random = reference.random_fractions(key, x.size)
    assert_same_bits(cpu.round_array(x, fmt, key), reference.round_to(x, fmt, random))


@pytest.mark.parametrize("name", ["bf16", "fp16", "e4m3", "e5m2", "e2m1", "e4m3fnuz"])
def test_stochastic_equals_gfloat_on_the_same_bits(name):
    x = np.concatenate([corners(GFLOAT[name], np.float32), random_bits(5, np.float32)])
    draws = (reference.random_fractions(Key(9), x.size) * 2**24).astype(np.int64)
    mode = gfloat.RoundMode.StochasticFastest
    want = gfloat.round_ndarray(GFLOAT[name], x.astype(float), mode, name == "e2m1", draws, 24)
    assert_same_bits(quantize(x, name, "stochastic", seed=9), want.astype(np.float32))


def test_philox_gives_its_authors_test_vectors():
    # From Random123's kat_vectors.
    assert list(reference.philox([0] * 4, 0)) == [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]
    digits = reference.philox([0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344], 0x299F31D0A4093822)
    assert list(digits) == [0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1]


def test_stochastic_rounding_leaves_global_generators_alone():
    x = torch.full((1000,), 1 + 2.0**-8)
    torch_state, numpy_state = torch.get_rng_state(), np.random.get_state()[1:3]
    assert not torch.equal(quantize(x, "bf16", "stochastic"), quantize(x, "bf16", "stochastic"))
    assert torch.equal(torch.get_rng_state(), torch_state)
    np.testing.assert_equal(np.random.get_state()[1:3], numpy_state)


def test_quantize_keeps_the_type_and_does_not_change_its_input():
    x = torch.linspace(0, 1, 12, dtype=torch.float64).reshape(3, 4).T.requires_grad_()
    copy = x.detach().clone()
    y = quantize(x, torch.bfloat16)
    assert y.dtype == torch.float64
    assert torch.equal(y, copy.bfloat16().double())
    assert torch.equal(x, copy)
    assert quantize(torch.tensor(0.3, dtype=torch.bfloat16), "e5m2").item() == 0.3125
    assert quantize(np.array([0.3], ">f4"), "e5m2").tolist() == [0.3125]
    assert quantize(np.empty((0, 3), np.float32), "mxfp4").shape == (0, 3)
    assert quantize(0.3, "E5M2") == 0.3125


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((np.arange(3), "bf16"), "int64"),
        ((np.ones(3, np.float16), "bf16"), "convert to float32"),
        ((1.0, "bf61"), "did you mean 'bf16'"),
        ((1.0, "m24"), "m1 to m23"),
        ((1.0, "e1m2"), "2 to 11 exponent bits"),
        ((1.0, "e4m3:inf"), "nan or saturate"),
        ((1.0, "bf16", "up"), "nearest, stochastic"),
        ((1.0, "bf16", "stochastic", -1), "seed"),
    ],
)
def test_bad_input(arguments, message):
    with pytest.raises(InputError, match=message):
        quantize(*arguments)


@pytest.mark.parametrize("name", ML_DTYPES)
def test_aliases_and_limits_are_ml_dtypes(name):
    fmt, info = get_format(ML_DTYPES[name]), ml_dtypes.finfo(ML_DTYPES[name])
    assert fmt.name == name
    assert (fmt.largest, fmt.smallest) == (float(info.max), float(info.smallest_subnormal))
