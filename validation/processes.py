"""Running a function in a subprocess, or on each rank of a gloo process group."""

from __future__ import annotations

import multiprocessing
import os
import pickle
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist

T = TypeVar("T")


def in_subprocess(function: Callable[..., T], *args: Any, threads: int | None = None) -> T:
    with _pool(1) as pool:
        if threads:
            pool.submit(_use_threads, threads).result()
        return pool.submit(function, *args).result()


def _use_threads(threads: int) -> None:
    os.environ["NUMBA_NUM_THREADS"] = str(threads)  # read when Numba is imported
    torch.set_num_threads(threads)


def as_ranks(size: int, function: Callable[..., T], *args: Any) -> list[T]:
    """What `function(rank, *args)` returns on each rank."""
    with tempfile.TemporaryDirectory() as folder, _pool(size) as pool:
        store = Path(folder, "store").as_uri()
        calls = [pool.submit(_rank, rank, size, store, function, args) for rank in range(size)]
        return [pickle.loads(call.result()) for call in calls]


def _pool(size: int) -> ProcessPoolExecutor:
    # A fork server imports torch once, and its children do not inherit this process's peak memory.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch", "torch._dynamo"])
    return ProcessPoolExecutor(size, context)


def _rank(rank: int, size: int, store: str, function: Callable[..., Any], args: Any) -> bytes:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", store, timedelta(seconds=120), size, rank)
    try:
        # Pickled by value: the pool would share tensors' memory with a process that is ending.
        return pickle.dumps(function(rank, *args))
    finally:
        dist.destroy_process_group()
