"""What `arithmetic` needs of torch. `gpu.ops` has the same for Triton."""

import torch
from torch import Tensor

from ulpfreeze.kernels.device.tables import Scalar

where, minimum, maximum = torch.where, torch.clamp_max, torch.clamp_min


def layout(i: Tensor) -> tuple[Scalar, Scalar, Scalar]:
    """The stored mantissa bits, the bias and infinity's bits, of the float as wide as `i`."""
    return (23, 127, 0xFF << 23) if i.element_size() == 4 else (52, 1023, 0x7FF << 52)


def bits(x: Tensor) -> Tensor:
    return x.view(torch.int32 if x.element_size() == 4 else torch.int64)


def from_bits(i: Tensor) -> Tensor:
    return i.view(torch.float32 if i.element_size() == 4 else torch.float64)


def magnitude(x: Tensor) -> Tensor:
    """The bits of abs(x), which order as the values do, with NaN on top."""
    return bits(x) & (2 ** (8 * x.element_size() - 1) - 1)


def float_bits(i: Tensor) -> Tensor:
    """The bits of the float whose value is `i`."""
    return bits(i.to(torch.float32 if i.element_size() == 4 else torch.float64))


def divide(x: Tensor, y: Tensor) -> Tensor:
    return x / y  # y is never a Python number, by whose reciprocal CUDA would multiply


def sqrt(x: Tensor) -> Tensor:
    return wide(x).sqrt().to(x.dtype)  # torch's float32 root on a CPU can be a bit off


def block_max(i: Tensor, block: int) -> Tensor:
    return i.reshape(-1, block).amax(1, keepdim=True).expand(-1, block).reshape(i.shape)


def wide(x: Tensor) -> Tensor:
    """`x` in the precision of sums."""
    return x.double() if sums_device(x.device) == x.device else x.float()


def sums_device(device: torch.device) -> torch.device:
    """Where a device's sums are kept: float32 cannot count past 2**24, and MPS has no float64."""
    return torch.device("cpu") if device.type == "mps" else device
