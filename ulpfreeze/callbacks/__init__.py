"""One-line callbacks for Hugging Face's Trainer and for Lightning. See docs/checking.md."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ulpfreeze.callbacks.filtering import use_gaf
    from ulpfreeze.callbacks.lightning import LightningCallback
    from ulpfreeze.callbacks.trainer import TrainerCallback

__all__ = ["LightningCallback", "TrainerCallback", "use_gaf"]

# Each loads its framework on first use.
_HOMES = {"LightningCallback": "lightning", "TrainerCallback": "trainer", "use_gaf": "filtering"}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)
