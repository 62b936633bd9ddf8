"""All inspection of stack frames. Each function here answers what no public hook can."""

import inspect
import sys
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import TypeVar

T = TypeVar("T")

_DCP_STATE_DICT = "torch.distributed.checkpoint.state_dict"


def in_dcp_state_dict() -> bool:
    """Return True inside torch.distributed.checkpoint's `get_state_dict` or `set_state_dict`.

    They keep only part of a `state_dict()`, and call `step()` with an lr of 0 to create the state.
    An optimizer's hooks cannot tell either from an ordinary call.
    """
    return _DCP_STATE_DICT in sys.modules and any(
        frame.f_globals.get("__name__") == _DCP_STATE_DICT for frame in _callers()
    )


def call_depth(code: CodeType, instance: object) -> int:
    """Count the calls of a method on `instance` that are on the stack.

    No optimizer hook runs when a step raises, so hooks alone cannot tell the next step from a
    nested `super().step()`.
    """
    return sum(f.f_code is code and f.f_locals.get("self") is instance for f in _callers())


def calls_in_progress(code: CodeType) -> int:
    """Count the calls of a function that are on the stack. A hook cannot tell if it is nested."""
    return sum(frame.f_code is code for frame in _callers())


def calling_instance(kind: type[T]) -> T | None:
    """Return the innermost `self` on the stack that is an instance of `kind`, or None.

    Trainer gives a callback no access to its CallbackHandler, which holds the callbacks' order.
    """
    instances = (frame.f_locals.get("self") for frame in _callers())
    return next((instance for instance in instances if isinstance(instance, kind)), None)


def _callers() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame is not None:
        yield frame
        frame = frame.f_back
