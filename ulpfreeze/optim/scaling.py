"""What an optimizer needs to work under a GradScaler, and to know of a CUDA graph."""

from typing import Any

import torch
from torch import Tensor


class SkipsOverflows:
    """torch will not unscale float16 gradients, so the optimizer says that it does so itself."""

    param_groups: Any

    @property
    def _step_supports_amp_scaling(self) -> bool:
        # Only then, since Lightning will not clip for an optimizer that says so.
        return any(p.dtype == torch.float16 for group in self.param_groups for p in group["params"])

    def _unscaling(self) -> float | None:
        """What to multiply this step's gradients by; None if one of them has overflowed."""
        if getattr(self, "found_inf", False):
            return None
        scale = getattr(self, "grad_scale", None)
        return 1.0 if scale is None else 1 / float(scale)


def capturing(p: Tensor) -> bool:
    return p.is_cuda and torch.cuda.is_current_stream_capturing()
