"""A fixture that runs each test on every back end available to this process.

Triton reads TRITON_INTERPRET when it is imported, and its interpreter patches `triton.language`
permanently. So the interpreter gets its own process, which test_triton.py starts.
"""

import dataclasses
import os

import pytest
import torch

from ulpfreeze.kernels import tensors
from ulpfreeze.kernels.device import eager

INTERPRETING = os.environ.get("TRITON_INTERPRET") == "1"
CUDA = [pytest.param(name, marks=pytest.mark.gpu) for name in ("cuda-triton", "cuda-torch")]


@pytest.fixture(params=["interpreter"] if INTERPRETING else ["torch", *CUDA])
def backend(request, monkeypatch):
    """Return a `DeviceBackend`, and make every tensor use its kernels during the test."""
    kernels = eager
    if not request.param.endswith("torch"):
        pytest.importorskip("triton")
        from ulpfreeze.kernels import gpu as kernels
    if request.param == "interpreter":  # its time depends on the programs, not on their width
        monkeypatch.setattr(kernels, "STORE_WIDTHS", (256, 1 << 15))
        monkeypatch.setattr(kernels, "STRIP_TILE", 1 << 13)
        monkeypatch.setattr(kernels, "STRIPS", 1)
        _speed_up_the_interpreter(monkeypatch)
    monkeypatch.setattr(tensors, "kernels_for", lambda _: kernels)
    return tensors.DeviceBackend(
        torch.device("cuda:0" if "cuda" in request.param else "cpu"), kernels
    )


def _speed_up_the_interpreter(monkeypatch):
    """Skip the interpreter's two slowest parts, neither of which affects the results.

    It patches `triton.language` again at each call of a helper, and runs overflow checks whose
    results it reads only in debug mode.
    """
    from triton.runtime import interpreter

    call, launch = interpreter.InterpretedFunction.__call__, interpreter.GridExecutor.__call__
    patched = set()

    def quick_launch(self, *arguments, **options):
        patched.clear()
        return launch(self, *arguments, **options)

    def quick_call(self, *arguments, **options):
        if self.fn.__module__ in patched:
            return self.rewrite()(*arguments, **options)
        patched.add(self.fn.__module__)
        return call(self, *arguments, **options)

    builder = interpreter.interpreter_builder
    unchecked = dataclasses.replace(builder.options, sanitize_overflow=False)
    monkeypatch.setattr(builder, "options", unchecked)
    monkeypatch.setattr(interpreter.GridExecutor, "__call__", quick_launch)
    monkeypatch.setattr(interpreter.InterpretedFunction, "__call__", quick_call)
