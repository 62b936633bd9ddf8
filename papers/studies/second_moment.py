"""Adam's second moment in bf16."""

from __future__ import annotations

from papers.section import Finding, Section
from papers.stored import Stored

ORDER = 20
TITLE = "The second moment"
PUBLISHED = {"nearest": 0.946, "stochastic": 0.825}


def section(stored: Stored) -> Section:
    config, nearest = stored.record("nearest")["config"], stored["nearest"]
    first = {rounding: stored[rounding]["at_first"] for rounding in PUBLISHED}
    text = (
        f"{config['coordinates']:,} second moments, stored in bf16, follow Gaussian gradients of "
        "constant variance, and start at that variance. Under nearest rounding they rise more "
        f"easily than they decay: after {config['steps']:,} steps they are "
        f"{nearest['moment_over_variance']:.1f} times the variance, and a share of "
        f"{nearest['at_last']:.3f} of them stall."
    )
    finding = Finding(
        "second-moment",
        "{nearest:.3f}, and {stochastic:.3f} under stochastic rounding".format(**first),
        "simulated gradients, the first 20 steps",
        "each is within 0.01",
        [abs(first[rounding] - share) <= 0.01 for rounding, share in PUBLISHED.items()],
    )
    return Section([text], [finding])
