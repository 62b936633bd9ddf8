"""Predict when weights stored in bf16, fp8 or another low-precision format stop changing."""

import importlib
from typing import TYPE_CHECKING, Any

from ulpfreeze.support.version import __version__ as __version__

if TYPE_CHECKING:
    from ulpfreeze import analytic as analytic
    from ulpfreeze import optim as optim
    from ulpfreeze.api.audit import audit as audit
    from ulpfreeze.api.export import export as export
    from ulpfreeze.api.predict import predict as predict
    from ulpfreeze.api.preflight import preflight as preflight
    from ulpfreeze.api.trial import trial as trial
    from ulpfreeze.errors import InputError as InputError
    from ulpfreeze.formats import Format as Format
    from ulpfreeze.formats import get_format as get_format
    from ulpfreeze.kernels.quantize import quantize as quantize
    from ulpfreeze.live.recording import Recording as Recording
    from ulpfreeze.live.recording import record as record
    from ulpfreeze.optim.fixed import fix as fix
    from ulpfreeze.results.export import Export as Export
    from ulpfreeze.results.prediction import Prediction as Prediction
    from ulpfreeze.results.trial import Trial as Trial
    from ulpfreeze.schedules.schedule import Schedule as Schedule

# Loaded on first use, so that the command line starts without NumPy, Numba or torch.
_MODULE_OF = {
    "Format": "formats",
    "InputError": "errors",
    "Schedule": "schedules.schedule",
    "get_format": "formats",
    "quantize": "kernels.quantize",
    "predict": "api.predict",
    "audit": "api.audit",
    "preflight": "api.preflight",
    "trial": "api.trial",
    "export": "api.export",
    "fix": "optim.fixed",
    "Export": "results.export",
    "Trial": "results.trial",
    "Prediction": "results.prediction",
    "record": "live.recording",
    "Recording": "live.recording",
}
_SUBMODULES = ("analytic", "callbacks", "formats", "optim")
__all__ = sorted([*_MODULE_OF, "analytic", "optim"])


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES:
        return importlib.import_module(f"{__name__}.{name}")
    if name in _MODULE_OF:
        return getattr(importlib.import_module(f"{__name__}.{_MODULE_OF[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
