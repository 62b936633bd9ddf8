import pytest

from tests.setups.helpers import tiny_llama, written
from ulpfreeze import preflight


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    return {dtype: tiny_llama(root / dtype, dtype) for dtype in ("bfloat16", "float32")}


@pytest.fixture
def check(tmp_path, models):
    def run(values, launcher="none", **options):
        if isinstance(launcher, dict):
            launcher = written(tmp_path, launcher, "launcher.yaml")
        path = written(tmp_path, values)
        return preflight(path, model=models["bfloat16"], launcher=launcher, **options)

    return run
