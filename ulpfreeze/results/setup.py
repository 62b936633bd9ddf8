"""How a training run stores its weights, as read from its config or from a live trainer."""

from dataclasses import dataclass, field

from ulpfreeze.results.harm import Harm

# Two values of `Setup.settled_by`: only the launcher is in doubt, or no flag can settle the doubt.
BY_LAUNCHER = "--launcher FILE, or --launcher none for python or torchrun"
BY_RUN = "ulpfreeze run --stop-after 40 -- COMMAND"
AND_ALSO = "; and "  # between the flags for two doubts


@dataclass(kw_only=True)
class Setup:
    """The value of `Prediction.setup`. docs/files.md lists every field.

    Attributes:
        trainer: The training framework, such as `trl` or `axolotl`.
        stored: The format that the trained weights are stored in.
        master_weights: Whether the run keeps fp32 weights, or None if that is unknown.
        because: The settings that decide `stored` and `master_weights`, as lower-case clauses.
        edit: The config keys to change and their new values, or None if no edit is needed or
            none exists.
        harm: The harm to this run.
        what_if: The formats in the result that were asked for, but that this run does not use.
        harm_without_master: If `master_weights` is unknown, the harm without a master copy.
        settled_by: If `master_weights` is unknown, the flag or the command that supplies the
            missing fact.
        trained: `all` or `adapters`.
        moments: The format of the optimizer state.
        bytes_per_parameter: The memory for one trained weight, its gradient and its optimizer
            state.
        edit_bytes_per_parameter: That memory after `edit`.
        cheaper_edit: If `edit` takes more memory, other keys and values that suffice with less.
        cheaper_edit_bytes_per_parameter: That memory after `cheaper_edit`.
        read_in: The framework versions whose source code the rules come from.
    """

    trainer: str
    stored: str
    master_weights: bool | None
    optimizer: str | None
    because: list[str]
    edit: dict[str, object] | None
    harm: str = Harm.UNDETERMINED.value
    what_if: list[str] = field(default_factory=list)
    harm_without_master: str | None = None
    settled_by: str | None = None
    model: str | None = None
    trained: str | None = None
    moments: str | None = None
    bytes_per_parameter: float | None = None
    edit_bytes_per_parameter: float | None = None
    cheaper_edit: dict[str, object] | None = None
    cheaper_edit_bytes_per_parameter: float | None = None
    read_in: str | None = None
