import os

import pytest

# The models are tiny, and tests run in parallel, so more threads would only compete for cores.
os.environ.setdefault("OMP_NUM_THREADS", "1")
pytest.register_assert_rewrite("tests.validation.checks")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if os.environ.get("TRITON_INTERPRET") == "1" or not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")
