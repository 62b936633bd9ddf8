"""Checks of the studies of kernels, speed and memory."""

from pytest import approx

from tests.validation.checks.helpers import named


def checkpoint_memory(runs):
    row, width = runs["checkpoints=2"], 12
    tables, block, norm = (50_257 + 1024) * width, 12 * width**2 + 13 * width, 2 * width
    assert (row["counted"], row["parameters"]) == (2, tables + block + norm)
    assert 1e7 < row["anonymous_bytes"] < 1e10  # bytes, not the kB that /proc gives
    export = runs["export-layers=1"]
    assert export["parameters"] == row["parameters"]
    assert export["anonymous_bytes"] < export["resident_bytes"]


def native_storage(runs):
    held = runs["cpu-matrices"]["bytes"]
    sizes = {"torch fused, fp32": 16, "torch fused, bf16": 8, "AdamW": 8, "AdamW, kahan": 10}
    sizes |= {"LowPrecision, stochastic": 12, "LowPrecision, kahan": 14}
    assert {name: held[name] for name in sizes} == approx(sizes, abs=0.25)
    assert not runs["cpu-matrices"]["not timed"]
    assert runs["cpu-host"]["seconds"].keys() >= {"torch fused, bf16", "AdamW", "fix"}
    for name, state in {"AdamW": 4, "SGD, momentum": 2, "SGD, no momentum": 0}.items():
        assert runs[f"cpu-fix-{name}"]["bytes"] == approx({"own": state, "fixed": state}, abs=0.05)


def speed(runs):
    """The study itself compares every count with torch's and ml_dtypes' before it times it."""
    summary = named(runs, "cpu-")
    assert summary["one-step"].keys() >= {"bf16", "torch casts", "ml_dtypes"}
    for name in ("record-demo", "record-gpt2"):
        row = summary[name]
        assert row["share"] == approx(row["record_ms"] / row["step_ms"], rel=1e-5)
    shapes = {name: row["shape"] for name, row in summary["other-shapes"].items()}
    assert (shapes["4 steps"], shapes["40 steps"]) == ([5, 4096], [41, 4096])
    for timed in summary["many-tensors"]["tensors"]["10"].values():
        assert "of the update gets through" in timed["current"]["answer"]
    assert summary["sweep"]["calls"]["current"].keys() == {"read", "bf16", "m1 to m23"}
    row, width = summary["checkpoints"], 24
    parameters = (128 + 1024 + 13 + 2) * width + 12 * width**2
    # Each holds the weights and two moments, in float32.
    assert row["bytes"] == approx(row["checkpoints"] * 12 * parameters, rel=0.1)


def kernel_bits(runs):
    for fmt, checks in runs["bits"]["torch"].items():
        assert checks == {
            "nearest": [4000, 0],
            "stochastic": [4000, 0],
            "kahan": [4000, 0],
            "counts": [2 * 24 if fmt == "bf16" else 2, 0],
        }


def watching(runs):
    row = runs["cpu-gpt2"]
    assert row["steps"] == 2 and row["longest_hooks_ms"] >= row["hooks_ms"] > 0
