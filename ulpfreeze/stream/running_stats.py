"""BatchNorm's running statistics, which are moving averages that no optimizer rounds."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, NamedTuple, Self

import numpy as np

from ulpfreeze.stream.tensor_names import module_names
from ulpfreeze.support.arrays import FLOATS, LazyTensor

if TYPE_CHECKING:
    import torch

_MEAN, _VARIANCE = "running_mean", "running_var"
_FORMATS = {"bfloat16": "bf16", "float16": "fp16"}
_EPS = 1e-5  # torch's default


class RunningStats(NamedTuple):
    """One layer's statistics. Those that are kept in fp32 beside 16-bit weights have no entry."""

    layer: str
    format: str | None  # None if the whole model is fp32, so that a cast would include them
    momentum: float | None  # None if it is not known
    mean_over_std: float  # of the median channel

    @classmethod
    def from_json(cls, fields: list) -> Self:
        layer, fmt, momentum, ratio = fields
        if fmt not in (None, *_FORMATS.values()):
            raise ValueError("an unknown format")
        return cls(str(layer), fmt, None if momentum is None else float(momentum), float(ratio))


def of_tensors(
    tensors: Mapping[str, LazyTensor], momentums: Mapping[str, float | None] | None = None
) -> tuple[RunningStats, ...]:
    """`tensors` is a state dict. `momentums` is by the name of a layer's `running_mean`."""
    all_fp32 = not any(tensor.dtype in _FORMATS for tensor in tensors.values())
    return tuple(_layers(tensors, momentums or {}, all_fp32))


def of_module(model: "torch.nn.Module") -> tuple[RunningStats, ...]:
    from torch.nn.parameter import is_lazy

    modules, buffers, momentums = dict(model.named_modules()), {}, {}
    names = module_names(model)
    for name, buffer in model.named_buffers():
        layer, _, kind = name.rpartition(".")
        # A frozen layer has no momentum, or one of 0. None stands for the mean of all batches.
        momentum = getattr(modules[layer], "momentum", 0)
        if kind in (_MEAN, _VARIANCE) and momentum != 0 and not (is_lazy(buffer) or buffer.is_meta):
            buffers[names[name]] = LazyTensor.of(buffer)
            momentums[names[name]] = 0.0 if momentum is None else float(momentum)
    all_fp32 = all(p.dtype.itemsize >= 4 for p in model.parameters())
    return tuple(_layers(buffers, momentums, all_fp32))


def _layers(
    tensors: Mapping[str, LazyTensor], momentums: Mapping[str, float | None], all_fp32: bool
) -> Iterator[RunningStats]:
    for name, mean in tensors.items():
        if not name.endswith(_MEAN) or mean.dtype not in FLOATS or not mean.size:
            continue
        prefix, fmt = name.removesuffix(_MEAN), _FORMATS.get(mean.dtype)
        variance = tensors.get(prefix + _VARIANCE)
        if variance is None or variance.shape != mean.shape or not (fmt or all_fp32):
            continue
        with np.errstate(invalid="ignore"):
            ratios = np.abs(mean.peek()) / np.sqrt(variance.peek() + _EPS)
        ratio = float(np.median(np.nan_to_num(ratios)))
        yield RunningStats(prefix.rstrip(".") or _MEAN, fmt, momentums.get(name), ratio)
