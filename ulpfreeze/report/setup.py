"""What a config or a live trainer was found to do, in words."""

import yaml

from ulpfreeze.results.prediction import Prediction
from ulpfreeze.results.setup import Setup
from ulpfreeze.support.arrays import StateDict


def opening(prediction: Prediction) -> str | None:
    """The first line, for a run that keeps a master."""
    if (setup := prediction.setup) is None or not setup.master_weights:
        return None
    return f"No harm, since small updates add up in fp32: {'; '.join(setup.because)}."


def found(setup: Setup) -> str:
    what = "adapters" if setup.trained == "adapters" else "weights"
    master = {True: "with an fp32 master", False: "with no master", None: "perhaps with a master"}
    parts = [f"{what} in {setup.stored}"]
    if setup.stored != "fp32":
        parts[0] += f" {master[setup.master_weights]}"
    if setup.optimizer:
        parts.append(f"{setup.optimizer} with {setup.moments} state")
    why = "" if setup.master_weights else f" Why: {'; '.join(setup.because)}."
    return f"Found ({setup.trainer}): {'; '.join(parts)}.{why}"


def edit_text(edit: dict[str, object]) -> str:
    """As YAML, with dotted keys nested."""
    nested: StateDict = {}
    for key, value in edit.items():
        *outer, last = key.split(".")
        holder = nested
        for part in outer:
            holder = holder.setdefault(part, {})
        holder[last] = value
    return yaml.safe_dump(nested, sort_keys=False).strip()
