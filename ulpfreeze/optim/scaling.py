"""Stepping under a GradScaler, and detecting the capture of a CUDA graph."""

from typing import Any

import torch
from torch import Tensor


class UnscalesGradients:
    """A mixin for optimizers that unscale gradients themselves, as GradScaler refuses float16 ones.

    GradScaler sets `grad_scale` and `found_inf` on such an optimizer before it calls `step`.
    """

    param_groups: Any

    @property
    def _step_supports_amp_scaling(self) -> bool:
        # True only with float16 parameters, since Lightning does not clip gradients if it is True.
        return any(p.dtype == torch.float16 for group in self.param_groups for p in group["params"])

    def _gradient_factor(self) -> float | None:
        """Return the factor that unscales this step's gradients, or None if one has overflowed."""
        if getattr(self, "found_inf", False):
            return None
        scale = getattr(self, "grad_scale", None)
        return 1.0 if scale is None else 1 / float(scale)


def is_capturing_cuda_graph(p: Tensor) -> bool:
    return p.is_cuda and torch.cuda.is_current_stream_capturing()
