"""What `LowPrecision` adds to its inner optimizer's state dict.

There are two stored layouts. A plain `state_dict()` has one more entry, under `STATE_KEY`. Under
torch.distributed.checkpoint (DCP) each parameter's state has the entries `DCP_KEYS`, and the
history of measurements is left out.
"""

from collections.abc import Mapping

from torch import Tensor

from ulpfreeze.errors import InputError
from ulpfreeze.optim.history import History
from ulpfreeze.optim.state_dicts import decode_json, encode_json
from ulpfreeze.support.arrays import StateDict

STATE_KEY = "low_precision"
STATE_VERSION = 1
_DCP_SETTINGS = STATE_KEY
_DCP_KAHAN = f"{STATE_KEY}_kahan"
_DCP_MASTER = f"{STATE_KEY}_master"
DCP_KEYS = (_DCP_SETTINGS, _DCP_KAHAN, _DCP_MASTER)


def saved_settings(format_name: str, rounding: str, seed: int) -> StateDict:
    return {
        "version": STATE_VERSION,
        "format": format_name,
        "rounding": rounding,
        "seed": str(seed),  # not every checkpoint format can hold a 64-bit integer
    }


def plain_entry(
    settings: StateDict,
    parameters: list[Tensor],
    history: History,
    kahan_buffers: Mapping[Tensor, Tensor],
    master_copies: Mapping[Tensor, Tensor],
) -> StateDict:
    """Return the entry that a plain state dict has under `STATE_KEY`."""
    return {
        **settings,
        "shapes": _shapes(parameters),
        "history": history.table(),
        "missed": history.missed,
        "kahan": {i: kahan_buffers[p] for i, p in enumerate(parameters) if p in kahan_buffers},
        "masters": {i: master_copies[p] for i, p in enumerate(parameters) if p in master_copies},
    }


def dcp_entries(
    settings: StateDict,
    p: Tensor,
    steps: int,
    kahan_buffer: Tensor | None,
    master_copy: Tensor | None,
    master_in_use: bool,
) -> StateDict:
    """Return the entries that DCP saves with one parameter, after `steps` steps."""
    fields = {**settings, "missed": steps, "mastered": master_in_use}
    entries = {_DCP_SETTINGS: encode_json(fields, p.device)}
    if kahan_buffer is not None:
        entries[_DCP_KAHAN] = kahan_buffer
    if master_copy is not None:
        entries[_DCP_MASTER] = master_copy
    return entries


def plain_entry_from_dcp(parameters: list[Tensor], extras: dict[Tensor, StateDict]) -> StateDict:
    """Convert every parameter's `dcp_entries` to the layout of `plain_entry`."""
    saved: StateDict = {"shapes": [], "history": None, "kahan": {}, "masters": {}}
    for i, p in enumerate(parameters):
        entries = extras.get(p, {})
        # Only a saved buffer shows the shape that the parameter had.
        buffers = [entries[key] for key in (_DCP_KAHAN, _DCP_MASTER) if key in entries]
        shaped = buffers[0] if buffers else p
        saved["shapes"].append(list(shaped.shape))
        if not entries:
            continue
        fields = decode_json(entries[_DCP_SETTINGS])
        saved |= fields
        if _DCP_KAHAN in entries:
            saved["kahan"][i] = entries[_DCP_KAHAN]
        if fields["mastered"] and _DCP_MASTER in entries:
            saved["masters"][i] = entries[_DCP_MASTER]
    return saved


def check_entry(saved: StateDict, settings: StateDict, parameters: list[Tensor]) -> None:
    """Raise InputError unless `saved` can be loaded with these settings and parameters."""
    if saved["version"] > STATE_VERSION:
        raise InputError(
            f"the state dict has version {saved['version']}: upgrade ulpfreeze to load it"
        )
    for option in ("format", "rounding"):
        if saved[option] != settings[option]:
            raise InputError(
                f"the state dict was saved with {option} {saved[option]}, not {settings[option]}: "
                f"use the same {option}, or delete its {STATE_KEY!r} key to load only the inner "
                "optimizer's state"
            )
    if saved["shapes"] != _shapes(parameters):
        raise InputError(
            "the state dict was saved for parameters of other shapes: build the optimizer for the "
            "same model"
        )


def load_buffers(saved: dict[int, Tensor], parameters: list[Tensor]) -> dict[Tensor, Tensor]:
    """Copy the buffers that were saved by parameter index to each parameter's device."""
    return {parameters[i]: x.to(parameters[i].device, copy=True) for i, x in saved.items()}


def _shapes(parameters: list[Tensor]) -> list[list[int]]:
    return [list(p.shape) for p in parameters]
