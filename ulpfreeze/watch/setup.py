"""The `Setup` of a watched run: what was seen of its dtypes, its master copy and its optimizer."""

from collections import Counter
from collections.abc import Collection

from ulpfreeze.formats import get_format
from ulpfreeze.results.prediction import Prediction
from ulpfreeze.results.setup import Setup
from ulpfreeze.rules import rounding_in
from ulpfreeze.watch.exchange import Status

_SEEN = {
    "nearest": "its large weights do not change where its small ones do",
    "stochastic": "its large weights change as often as stochastic rounding makes them",
    "kahan": "its small updates add up, in a Kahan buffer or in a master copy of its own",
    None: "too few of them have changed to show how it rounds",
}


def format_of(dtype: str) -> str:
    return "fp32" if dtype == "float64" else get_format(dtype).name


def setup_of(
    status: Status, prediction: Prediction, rounding: str | None, keys: Collection[str]
) -> Setup:
    """`rounding` is what the weights of the tensors `keys` show, if they do."""
    ((stored, result),) = prediction.items()
    sizes: Counter[str] = Counter()
    for key in keys:
        sizes[status.tensors[key]["optimizer"]] += status.tensors[key]["size"]
    optimizers = [status.optimizers[key] for key, _ in sizes.most_common()]
    main, dtypes = optimizers[0], {status.tensors[key]["dtype"] for key in keys}
    because = [f"the optimizer updates {' and '.join(sorted(dtypes))} tensors"]

    master: bool | None = False
    if stored == "fp32":
        master, stored = True, format_of(status.model_dtype or "float32")
        if stored != "fp32":
            because = [f"the optimizer updates float32 copies of the model's {stored} weights"]
    elif all(optimizer["has_master"] for optimizer in optimizers) and rounding != "nearest":
        master, because = True, ["the optimizer's state holds a float32 copy of the weights"]
    else:
        if "float32" in dtypes:
            because.append(f"they are rounded to {stored} between steps")
        because.append(_SEEN[rounding])
        declared = rounding_in([main["options"]])
        if rounding == "nearest" and declared != "nearest":
            because.append(f"its option for {declared} rounding has no effect on them")
        if rounding is None or (rounding == "kahan" and declared != "kahan"):
            master = None if main["state_dtype"] is None or rounding is None else False

    state = main["state_dtype"]
    trains_adapters = all("lora_" in name for name in result.tensors)
    return Setup(
        trainer=status.trainer or "loop",
        stored=stored,
        master_weights=master,
        optimizer=" and ".join(dict.fromkeys(optimizer["name"] for optimizer in optimizers)),
        because=because,
        edit=None,
        harm=result.harm,
        trained="adapters" if trains_adapters else "all",
        moments="8-bit" if state == "uint8" else format_of(state) if state else "no per-weight",
    )
