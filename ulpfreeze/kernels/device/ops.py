"""The primitive operations of `arithmetic`, in torch. `gpu.ops` has the same ones in Triton."""

import torch
from torch import Tensor

from ulpfreeze.kernels.device.tables import Scalar

where, minimum, maximum = torch.where, torch.clamp_max, torch.clamp_min


def layout(i: Tensor) -> tuple[Scalar, Scalar, Scalar]:
    """Return the mantissa bits, the bias and the bits of infinity, for a float as wide as `i`."""
    return (23, 127, 0xFF << 23) if i.element_size() == 4 else (52, 1023, 0x7FF << 52)


def bits(x: Tensor) -> Tensor:
    return x.view(torch.int32 if x.element_size() == 4 else torch.int64)


def from_bits(i: Tensor) -> Tensor:
    return i.view(torch.float32 if i.element_size() == 4 else torch.float64)


def magnitude(x: Tensor) -> Tensor:
    """Return the bits of abs(x). They sort as the values do, with NaN above infinity."""
    return bits(x) & (2 ** (8 * x.element_size() - 1) - 1)


def float_bits(i: Tensor) -> Tensor:
    """Convert the integer `i` to a float, and return that float's bits."""
    return bits(i.to(torch.float32 if i.element_size() == 4 else torch.float64))


def divide(x: Tensor, y: Tensor) -> Tensor:
    return x / y  # y must be a tensor: CUDA would multiply by a Python number's reciprocal


def sqrt(x: Tensor) -> Tensor:
    return upcast(x).sqrt().to(x.dtype)  # torch's float32 sqrt on a CPU can be off by a bit


def block_max(i: Tensor, block: int) -> Tensor:
    return i.reshape(-1, block).amax(1, keepdim=True).expand(-1, block).reshape(i.shape)


def upcast(x: Tensor) -> Tensor:
    """Convert `x` to the dtype of sums: float64, or float32 on a device that lacks it."""
    return x.double() if sums_device(x.device) == x.device else x.float()


def sums_device(device: torch.device) -> torch.device:
    """Return the device for sums: float32 cannot count past 2**24, and MPS has no float64."""
    return torch.device("cpu") if device.type == "mps" else device
