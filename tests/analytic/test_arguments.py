import re
import subprocess
import sys

import numpy as np
import pytest

from ulpfreeze import analytic as a
from ulpfreeze.errors import InputError

RUN = a.Schedule(1e-3, 100)
W = a.Histogram.of([1.0, 2.0])

BAD = [
    ("weight", lambda: a.ulp(np.nan)),
    ("weight", lambda: a.ulp("1.0")),
    ("weight", lambda: a.ulp(None)),
    ("weight", lambda: a.ulp(1j)),
    ("weight", lambda: a.ulp([[1], [1, 2]])),
    ("weight must be within the range of e4m3", lambda: a.thresholds([1, 465], "e4m3")),
    ("unknown format", lambda: a.ulp(1, "bf17")),
    ("fmt 'mxfp8'", lambda: a.ulp(1, "mxfp8")),
    ("fmt 'nvfp4'", lambda: a.frozen_share([1], 1e-3, "nvfp4")),
    ("fmt 'e4m3:scaled'", lambda: a.ulp(1, "e4m3:scaled")),
    ("fmt 'e4m3:scaled'", lambda: a.Histogram.gaussian(1, "e4m3:scaled")),
    ("weight has shape (2,), update", lambda: a.is_frozen([1, 2], [1, 2, 3])),
    ("update_per_lr", lambda: a.critical_lr(1, update_per_lr=0)),
    ("lr", lambda: a.largest_moving_weight(0)),
    ("lr", lambda: a.largest_moving_weight([1e-3, -1e-3])),
    ("update", lambda: a.mantissa_needed(1, 0)),
    ("update", lambda: a.rho(1, np.inf)),
    ("weights", lambda: a.frozen_share([], 1e-3)),
    ("weights", lambda: a.frozen_share(np.float32([1, np.nan]), 1e-3)),
    ("weights", lambda: a.frozen_share(np.float32([1, -np.inf]), 1e-3, "e4m3:scaled")),
    ("weights", lambda: a.frozen_share(np.float32([1e5]), 1e-3, "fp16")),
    ("size", lambda: a.delivered_progress([1], -1e-3)),
    ("updates", lambda: W.frozen_share(1e-3, updates="adam")),
    ("updates", lambda: W.delivered_progress(1e-3, updates="adam")),
    ("threshold", lambda: W.critical_size(0)),
    ("threshold", lambda: W.critical_size(1)),
    ("std", lambda: a.Histogram.gaussian(0)),
    ("std", lambda: a.Histogram.gaussian(200, "e4m3")),
    ("histograms", lambda: a.Histogram.stack([])),
    ("histograms", lambda: a.Histogram.stack([W, a.Histogram.of([1], "fp16")])),
    ("schedule", lambda: a.freeze_step("cosine", 1e-4)),
    ("critical_lr", lambda: a.freeze_step(RUN, -1)),
    ("critical_lr", lambda: a.moving_window(RUN, np.nan)),
    ("warmup", lambda: a.Schedule(1e-3, 100, warmup=101)),
    ("lr * curvature", lambda: a.quadratic_freeze(1, 0, 1.5)),
    ("curvature", lambda: a.quadratic_freeze(1, 0, 0.1, curvature=0)),
    ("optimum", lambda: a.quadratic_freeze(1, 1e6, 0.1, "fp16")),
    ("beta1", lambda: a.adam_update_size(1)),
    ("snr", lambda: a.adam_update_size(snr=-1)),
    ("beta2", lambda: a.adam_step_bound(0.9, 1)),
    ("step", lambda: a.adam_step_bound(step=0)),
    ("steps", lambda: a.adam_step_after_silence(1.5)),
    ("random_bits", lambda: a.stochastic_step(1, 1e-3, random_bits=0)),
    ("weight + update", lambda: a.stochastic_step(448, 1, "e4m3")),
    ("steps", lambda: a.stochastic_snr(1, 1e-3, 0)),
    ("weight's threshold", lambda: a.kahan_thresholds(1e9, buffer="fp16")),
    ("rate", lambda: a.decay_stalls(1, 2)),
    ("beta2", lambda: a.second_moment_stall_chance(1)),
    ("moment", lambda: a.second_moment_stall_chance(0.99, "fp16", moment=1e-12)),
    ("rounding", lambda: a.second_moment_stall_chance(rounding="kahan")),
    ("decay", lambda: a.ema_dead_zone(1, 1)),
    ("decay", lambda: a.ema_stalls(1, 2, -0.1)),
]


@pytest.mark.parametrize(("start", "call"), BAD)
def test_the_message_starts_with_the_argument(start, call):
    with pytest.raises(InputError, match=f"^{re.escape(start)}"):
        call()


def test_nothing_heavy_is_imported():
    program = (
        "import sys; from ulpfreeze import analytic;"
        "assert 'scipy' not in sys.modules;"
        "analytic.frozen_share([1.0], 1e-3);"
        "assert not {'torch', 'sympy', 'numba', 'theory'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
