import pytest

from tests.forecast.helpers import noise_run


@pytest.fixture(scope="session")
def adam_run(tmp_path_factory):
    return noise_run(tmp_path_factory.mktemp("adam"))
