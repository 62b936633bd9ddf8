import pytest

from tests.setups.helpers import tiny_llama


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    return {dtype: tiny_llama(root / dtype, dtype) for dtype in ("bfloat16", "float32")}
