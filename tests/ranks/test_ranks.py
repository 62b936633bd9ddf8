"""One launch of two gloo ranks runs every check. Set RANKS=4 for HSDP's two by two."""

import os
import traceback

import pytest
import torch.distributed as dist

from tests.ranks import fix_checks, optimizer_checks, recording_checks, storage_checks
from validation.processes import as_ranks

pytestmark = pytest.mark.slow

CHECKS = recording_checks.CHECKS | storage_checks.CHECKS | optimizer_checks.CHECKS
CHECKS |= fix_checks.CHECKS


def run_checks(rank, names, folder):
    failures = {}
    for i, name in enumerate(names):
        (folder / str(i)).mkdir(exist_ok=True)
        try:
            CHECKS[name](folder / str(i))
        except BaseException:
            failures[name] = f"rank {rank}: {traceback.format_exc()}"
        dist.barrier()
    return failures


@pytest.fixture(scope="module")
def failures(request, tmp_path_factory):
    chosen = [item for item in request.session.items if item.module is request.module]
    names = [item.callspec.params["name"] for item in chosen]
    size = int(os.environ.get("RANKS", 2))
    return as_ranks(size, run_checks, names, tmp_path_factory.mktemp("ranks"))


@pytest.mark.parametrize("name", CHECKS)
def test_on_every_rank(name, failures):
    for found in failures:
        if name in found:
            pytest.fail(found[name], pytrace=False)
