"""What a trainer's config, or a live trainer, says of how the weights are stored."""

from dataclasses import dataclass, field

from ulpfreeze.results.harm import Harm


@dataclass(kw_only=True)
class Setup:
    """`Prediction.setup`. docs/results.md has the fields."""

    trainer: str
    stored: str
    master_weights: bool | None
    optimizer: str | None
    because: list[str]
    edit: dict[str, object] | None
    harm: str = Harm.UNDETERMINED.value
    what_if: list[str] = field(default_factory=list)  # the formats that are not this run's
    harm_without_master: str | None = None
    settled_by: str | None = None
    model: str | None = None
    trained: str | None = None
    moments: str | None = None
    bytes_per_parameter: float | None = None
    edit_bytes_per_parameter: float | None = None
    read_in: str | None = None
