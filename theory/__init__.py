"""SymPy derivations of the formulas in `ulpfreeze.analytic`. Run `python -m theory`."""

from theory import adam, fixes, grid, optimizers, quadratic, schedules, shares, stalls
from theory.proof import Derivation

TOPICS: dict[str, list[Derivation]] = {
    module.__name__.rpartition(".")[2]: module.DERIVATIONS
    for module in (grid, shares, schedules, quadratic, adam, optimizers, fixes, stalls)
}
