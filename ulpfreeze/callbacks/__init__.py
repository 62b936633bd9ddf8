"""One-line callbacks for Hugging Face's Trainer and for Lightning. See docs/callbacks.md."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ulpfreeze.callbacks.lightning import LightningCallback
    from ulpfreeze.callbacks.trainer import TrainerCallback

__all__ = ["LightningCallback", "TrainerCallback"]

# Each loads its framework on first use. A module has the name of its extra.
_HOMES = {"LightningCallback": "lightning", "TrainerCallback": "trainer"}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)
