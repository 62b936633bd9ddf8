"""Runs every study at its smoke scale, and checks its results."""

import pytest

from tests.validation.checks import fixes, freeze, gaf, harm, speed, zero_order
from validation import results, studies
from validation.__main__ import main

pytestmark = pytest.mark.slow


CHECKS = {
    "adamw": fixes.adamw,
    "adapters": freeze.adapters,
    "advice": fixes.advice,
    "advice_finetune": fixes.advised,
    "calibration": harm.calibration,
    "cdrge_basics": zero_order.cdrge_basics,
    "cdrge_bptt": zero_order.cdrge_bptt,
    "cdrge_freeze": zero_order.cdrge_freeze,
    "checkpoint_memory": speed.checkpoint_memory,
    "cnn": freeze.freeze,
    "decoder": freeze.freeze,
    "evidence": freeze.evidence,
    "export": fixes.export,
    "gaf_equivalence": gaf.gaf_equivalence,
    "gaf_freeze": gaf.gaf_freeze,
    "gaf_grid": gaf.gaf_grid,
    "gaf_label_noise": gaf.gaf_label_noise,
    "gaf_language": gaf.gaf_language,
    "gaf_overhead": gaf.gaf_overhead,
    "gpt2": freeze.gpt2,
    "in_place": fixes.in_place,
    "kernel_bits": speed.kernel_bits,
    "loss_cost": harm.loss_cost,
    "lr_sweep": harm.lr_sweep,
    "native_storage": speed.native_storage,
    "optimizers": freeze.optimizers,
    "outside_runs": harm.outside_runs,
    "paper_gpt": freeze.freeze,
    "preflight": freeze.preflight,
    "regression": freeze.regression,
    "second_moment": fixes.second_moment,
    "small_gpt": freeze.small_gpt,
    "speed": speed.speed,
    "stochastic_rounding": fixes.stochastic_rounding,
    "tanh_networks": freeze.tanh_networks,
    "unseen_sweeps": harm.unseen_sweeps,
    "watching": speed.watching,
}


def test_every_study_has_a_check():
    assert sorted(CHECKS) == studies.names()


@pytest.mark.parametrize("study", studies.names())
def test_study_runs_at_smoke_scale(study, tmp_path):
    assert main([study, "--scale", "smoke", "--out", str(tmp_path)]) == 0
    records = [results.load(path) for path in (tmp_path / "smoke" / study).glob("*.json")]
    assert records
    assert all(record["result"] and record["scale"] == "smoke" for record in records)
    CHECKS[study]({record["run"]: record["result"] for record in records})
