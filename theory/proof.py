"""What a derivation yields, and how it is checked."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import sympy as sp
from sympy import Expr, Symbol


def same(left: Expr, right: Expr) -> bool:
    """Return True if SymPy can prove the two equal, and False if it cannot."""
    difference = sp.sympify(left - right)
    return sp.expand(difference) == 0 or sp.simplify(difference) == 0


@dataclass(frozen=True)
class Formula:
    """A result: what SymPy `derived` from the assumptions, and the form `stated` in the docs."""

    name: str
    label: str  # LaTeX
    derived: Expr
    stated: Expr

    def holds(self) -> bool:
        return same(self.derived, self.stated)


@dataclass(frozen=True)
class Lemma:
    """A step that the proof needs. SymPy gives None if it cannot decide, which is a failure."""

    name: str
    verdict: object

    def holds(self) -> bool:
        return self.verdict is True or self.verdict is sp.true


Claims = Iterator[Formula | Lemma]


@dataclass(frozen=True)
class Derivation:
    """A generator of claims, whose docstring has its title and then its assumptions."""

    derive: Callable[[], Claims]
    functions: tuple[str, ...]  # the names in ulpfreeze.analytic that implement it

    @functools.cached_property
    def claims(self) -> list[Formula | Lemma]:
        return list(self.derive())

    @property
    def title(self) -> str:
        return self._text[0].removesuffix(".")

    @property
    def assumptions(self) -> str:
        return self._text[2]

    @property
    def _text(self) -> tuple[str, str, str]:
        return (inspect.getdoc(self.derive) or "").partition("\n\n")


def proves(*functions: str) -> Callable[[Callable[[], Claims]], Derivation]:
    return lambda derive: Derivation(derive, functions)


def solve_for(unknown: Symbol, left: Expr, right: Expr) -> Expr:
    """Return the only solution of `left = right`. Raise ValueError for none or several."""
    (solution,) = sp.solve(sp.Eq(left, right), unknown)
    return solution


def geometric_sum(term: Expr, index: Symbol, count: Expr) -> Expr:
    """Sum a geometric `term` over `index` from 0 to `count - 1`. Its ratio must not be 1.

    An infinite sum also assumes a ratio below 1.
    """
    ratio = sp.simplify(term.subs(index, index + 1) / term)
    if ratio.has(index):
        raise ValueError(f"{term} is not geometric in {index}")
    r = sp.Dummy(positive=True)
    total = sp.summation(r**index, (index, 0, count - 1)).subs({sp.Eq(r, 1): False, r < 1: True})
    return term.subs(index, 0) * total.subs(r, ratio)


def normal_density(x: Expr, std: Expr) -> Expr:
    return sp.exp(-(x**2) / (2 * std**2)) / (sp.sqrt(2 * sp.pi) * std)
