"""ResNet-18 (He et al., 2015) with its ImageNet stem, which GAF's authors use on CIFAR-100."""

from __future__ import annotations

import torch
from torch import Tensor, nn
from torch.nn import functional as F

MARGIN = 4


def resnet18(classes: int, width: int = 64, augment: bool = True) -> nn.Module:
    layers: list[nn.Module] = [ShiftAndFlip()] if augment else []
    layers += [_convolution(3, width, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)]
    before = width
    for after in (width, 2 * width, 4 * width, 8 * width):
        layers += [_Block(before, after), _Block(after, after)]
        before = after
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(before, classes))


class ShiftAndFlip(nn.Module):
    """In training, a random crop of each padded image, mirrored half the time, on the device."""

    def forward(self, images: Tensor) -> Tensor:
        if not self.training:
            return images
        (count, _, side, _), device = images.shape, images.device
        starts = torch.randint(2 * MARGIN + 1, (2, count, 1), device=device)
        rows, columns = starts + torch.arange(side, device=device)
        columns = torch.where(torch.rand(count, 1, device=device) < 0.5, columns.flip(1), columns)
        which = torch.arange(count, device=device)[:, None, None]
        crops = F.pad(images, [MARGIN] * 4)[which, :, rows[:, :, None], columns[:, None]]
        return crops.permute(0, 3, 1, 2).contiguous()


class _Block(nn.Module):
    def __init__(self, before: int, after: int) -> None:
        super().__init__()
        stride = after // before
        self.path = nn.Sequential(
            _convolution(before, after, 3, stride), nn.ReLU(), _convolution(after, after, 3, 1)
        )
        self.shortcut = nn.Identity() if stride == 1 else _convolution(before, after, 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(self.path(x) + self.shortcut(x))


def _convolution(before: int, after: int, size: int, stride: int) -> nn.Module:
    convolution = nn.Conv2d(before, after, size, stride, size // 2, bias=False)
    nn.init.kaiming_normal_(convolution.weight, mode="fan_out", nonlinearity="relu")
    return nn.Sequential(convolution, nn.BatchNorm2d(after))
