"""The verdict on a trainer's setup: whether it is harmed, and which config keys to change."""

from dataclasses import replace

from ulpfreeze.results.harm import Harm
from ulpfreeze.results.prediction import FormatResult
from ulpfreeze.results.setup import AND_ALSO, BY_RUN, Setup
from ulpfreeze.spec.run_spec import ConfigEdit, TrainerSpec


def judge_setup(
    trainer: TrainerSpec, formats: dict[str, FormatResult], are_copies: bool
) -> tuple[Setup, dict[str, FormatResult]]:
    """Return the setup, and the results with the run's own harm left open if it is uncertain.

    `are_copies` is True if the formats are low-precision copies of a master, and not what-ifs.
    """
    precision = trainer.precision
    master, because, settled_by = precision.master_copy, list(precision.because), None
    harm, harm_without_master = Harm.NONE.value, None
    edits: list[ConfigEdit] = []
    own = None if master else formats[precision.format]
    if own is not None and (own.harm != Harm.NONE or precision.is_assumed):
        harm, edits = own.harm, [edit for edit in trainer.edits if _suffices(edit, own)]
        # The forecast assumes no master copy. If there is one, it can only reduce the harm.
        if master is None or not trainer.optimizer_is_known:
            master, settled_by = None, precision.settled_by
            harm, harm_without_master = Harm.UNDETERMINED.value, own.harm
            interval = own.gain_lost_interval and (0.0, own.gain_lost_interval[1])
            if precision.is_assumed:  # the real settings may be worse than those that were read
                interval = None
            formats = formats | {
                precision.format: replace(own, harm=harm, gain_lost_interval=interval)
            }
        if not trainer.optimizer_is_known:
            if settled_by != BY_RUN:
                settled_by = AND_ALSO.join(filter(None, [settled_by, "--optimizer"]))
            because.append(
                f"the optimizer {trainer.optimizer_name} is unknown, and may keep a master copy"
            )
    edit = edits[0] if edits else None
    cheaper = _cheaper_edit(edits)
    what_if = []
    if not are_copies:
        what_if = [name for name in formats if own is None or name != precision.format]
    setup = Setup(
        trainer=trainer.name,
        stored=precision.format,
        master_weights=master,
        optimizer=trainer.optimizer_name,
        because=because,
        edit=dict(edit.values) if edit else None,
        harm=harm,
        what_if=what_if,
        harm_without_master=harm_without_master,
        settled_by=settled_by,
        model=trainer.model,
        trained="adapters" if trainer.trains_adapters else "all",
        moments=precision.state_format,
        bytes_per_parameter=trainer.bytes_per_parameter,
        edit_bytes_per_parameter=edit.bytes_per_parameter if edit else None,
        cheaper_edit=dict(cheaper.values) if cheaper else None,
        cheaper_edit_bytes_per_parameter=cheaper.bytes_per_parameter if cheaper else None,
        read_in=trainer.read_in,
    )
    return setup, formats


def _suffices(edit: ConfigEdit, result: FormatResult) -> bool:
    if edit.fix_kind is None:
        return True
    fixes = result.advice.fixes if result.advice else []
    return any(fix.suffices and fix.kind == edit.fix_kind for fix in fixes)


def _cheaper_edit(edits: list[ConfigEdit]) -> ConfigEdit | None:
    """If the best edit keeps the weights in fp32, return the cheapest one that does not."""
    if not edits or edits[0].fix_kind is not None:
        return None
    most = edits[0].bytes_per_parameter
    cheaper = [edit for edit in edits if edit.fix_kind and edit.bytes_per_parameter < most]
    return min(cheaper, key=lambda edit: edit.bytes_per_parameter, default=None)
