"""Each check runs on every back end that this process can reach.

Triton reads TRITON_INTERPRET when it is imported, and its interpreter patches the language for
good. So the interpreter gets a process of its own, which test_triton.py starts.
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
    """A `DeviceBackend`, whose kernels also serve every tensor for the length of the test."""
    kernels = eager
    if not request.param.endswith("torch"):
        pytest.importorskip("triton")
        from ulpfreeze.kernels import gpu as kernels
    if request.param == "interpreter":  # it pays by the program, not by the lane
        monkeypatch.setattr(kernels, "STORE_WIDTHS", (256, 1 << 15))
        monkeypatch.setattr(kernels, "STRIP_TILE", 1 << 13)
        monkeypatch.setattr(kernels, "STRIPS", 1)
        _hurry_the_interpreter(monkeypatch)
    monkeypatch.setattr(tensors, "kernels_for", lambda _: kernels)
    return tensors.DeviceBackend(
        torch.device("cuda:0" if "cuda" in request.param else "cpu"), kernels
    )


def _hurry_the_interpreter(monkeypatch):
    """Most of its time goes on patching the language again at each call of a helper, and on
    overflow checks whose results it reads only in debug mode."""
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
