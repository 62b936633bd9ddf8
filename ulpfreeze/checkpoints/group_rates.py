"""The rates of all of a run's parameter groups: from the files first, else from the user."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from ulpfreeze.checkpoints import rates
from ulpfreeze.checkpoints.checkpoint import Coverage
from ulpfreeze.checkpoints.rates import GroupRates, LrObservation, close
from ulpfreeze.checkpoints.raw import RawCheckpoint
from ulpfreeze.schedules.schedule import Schedule, delayed, scaled
from ulpfreeze.support.lazy import as_number

GroupId = tuple[int, int]  # optimizer, group
FLAGS = "--lr, --steps, --schedule and --warmup, or --lr-file"


def group_rates(
    saves: list[RawCheckpoint], given: Schedule | None, notes: list[str]
) -> dict[GroupId, GroupRates]:
    """The first entry is the first group's, and is there even if no optimizer was saved."""
    tracks = _tracks(saves) or {(0, 0): []}
    first = next(iter(tracks.values()))
    last = max(saves[-1].step or 1, 1)
    total = next((saved.total_steps for saved in reversed(saves) if saved.total_steps), None)
    logged = {step: rate for saved in saves for step, rate in saved.logged.items()}
    plans = next((saved.candidates for saved in reversed(saves) if saved.candidates), [])
    fitting = [plan for plan, _ in rates.fitting_plans(plans, first, logged)]
    if plans and plans[0].declared and not fitting:
        notes.append(f"The saved rates do not follow {plans[0].source}, which is set aside.")

    def from_files(group: int, track: list[LrObservation]) -> GroupRates:
        ratio = _ratio(track, first)
        own = logged if track is first else {}
        if track is not first and all(_follows(track, first, ratio)):
            own = {step: rate * ratio for step, rate in logged.items()}
        found = rates.from_scheduler(track, group, last, total) if track else None
        for candidates in (fitting, rates.fitted_plans(track, own)):
            matches = [] if found else rates.fitting_plans(candidates, track, own, ratio)
            found = found or rates.from_plans(matches, track, last)
        return found or rates.from_points(
            track, own, last, plans[0].peak * ratio if plans else None
        )

    found: dict[GroupId, GroupRates] = {}
    alike: dict[object, GroupRates] = {}  # a run can have a group for each tensor
    for key, track in tracks.items():
        marks = key[0], *((s.step, s.lr, as_number(s.options.get("initial_lr"))) for s in track)
        found[key] = alike[marks] = alike.get(marks) or from_files(key[1], track)
    if given is not None:
        found = _with_given(found, tracks, logged, given, last, notes)
    for result in found.values():
        if result.note:
            reach = "Nothing is known past the last checkpoint"
            notes.append(f"{result.note}. {reach}; for the whole schedule, give {FLAGS}.")
    return found


def _with_given(
    found: dict[GroupId, GroupRates],
    tracks: dict[GroupId, list[LrObservation]],
    logged: dict[int, float],
    given: Schedule,
    last: int,
    notes: list[str],
) -> dict[GroupId, GroupRates]:
    first, lead = next(iter(tracks.values())), next(iter(found.values()))
    if lead.coverage is Coverage.WHOLE_RUN and lead.schedule is not None:
        if differs(given, lead.schedule):
            notes.append(
                f"The schedule that you gave ({given.describe()}) contradicts the run's own "
                f"({lead.schedule.describe()}), which is used instead."
            )
        return found

    def against(track: list[LrObservation], factor: float = 1) -> str | None:
        shrunk = [replace(seen, lr=seen.lr / factor) for seen in track] if factor else []
        own = logged if track is first and factor == 1 else {}
        return contradiction(given, shrunk, own)

    # The user may have described any of the groups.
    reference = next((track for track in tracks.values() if not against(track)), None)
    if reference is None:
        notes.append(
            f"The schedule that you gave contradicts the saved rates ({against(first)}), so it is "
            "set aside. Check its peak, length and warm-up."
        )
        return found
    if given.steps < last:
        notes.append(
            f"The schedule that you gave ends at step {given.steps:,}, before the checkpoint of "
            f"step {last:,}; its last rate is held from there. Check its length."
        )
    given = aligned(given, reference)
    for key, track in tracks.items():
        factor = _ratio(track, reference)
        if found[key].coverage is not Coverage.WHOLE_RUN and not against(track, factor):
            found[key] = filled(found[key], given, factor, track)
    return found


def _tracks(saves: list[RawCheckpoint]) -> dict[GroupId, list[LrObservation]]:
    tracks: dict[GroupId, list[LrObservation]] = {}
    for saved in saves:
        for index, optimizer in enumerate(saved.optimizers):
            for place, group in enumerate(optimizer.groups):
                lr = as_number(group.options.get("lr"))
                if saved.step and lr is not None and group.keys:
                    seen = LrObservation(
                        saved.step, lr, group.options, optimizer, saved.epoch is not None
                    )
                    tracks.setdefault((index, place), []).append(seen)
    return tracks


def _ratio(track: list[LrObservation], reference: list[LrObservation]) -> float:
    if track is reference:
        return 1
    ours, theirs = (as_number(t[-1].options.get("initial_lr")) for t in (track, reference))
    if ours is not None and theirs:
        return ours / theirs
    saved = {seen.step: seen.lr for seen in reference}
    return next((seen.lr / saved[seen.step] for seen in track if saved.get(seen.step)), 1)


def _follows(
    track: list[LrObservation], reference: list[LrObservation], ratio: float
) -> list[bool]:
    saved = {seen.step: seen.lr * ratio for seen in reference}
    return [bool(rates.close(s.lr, saved.get(s.step, -1), s.lr)) for s in track]


_SLACK = 0.02  # for rates that were rounded in an export, or interpolated


def contradiction(
    given: Schedule, track: list[LrObservation], logged: dict[int, float]
) -> str | None:
    """The worst disagreement, in words. A step either way is allowed: scripts count differently."""
    points = logged | {seen.position: seen.lr for seen in track}
    # A table that stops at step t does not know the next step's rate, which is the one saved.
    points = {t: lr for t, lr in points.items() if t < given.steps or given.kind != "points"}
    if not points:
        return None
    steps, rates = np.array(list(points), float), np.array(list(points.values()))
    near = np.array([given.rates(steps + shift) for shift in (-1, 0, 1, 2)])
    miss = np.maximum(near.min(axis=0) - rates, rates - near.max(axis=0))
    miss -= _SLACK * rates + 1e-4 * given.lr
    worst = int(miss.argmax())
    if miss[worst] <= 0:
        return None
    return f"at step {steps[worst]:,.0f} it has {near[2, worst]:.3g}, they {rates[worst]:.3g}"


def aligned(given: Schedule, track: list[LrObservation]) -> Schedule:
    """A log written after the scheduler's step has each rate one step early: move it back."""
    known = [seen for seen in track if seen.ahead == 1 and seen.step <= given.steps]
    if given.kind != "points" or not known:
        return given
    at, saved = np.array([s.position for s in known], float), np.array([s.lr for s in known])
    early, right = (close(given.rates(at + shift), saved, given.lr).all() for shift in (0, 1))
    return delayed(given) if early and not right else given


def filled(
    rates: GroupRates, given: Schedule, factor: float, track: list[LrObservation]
) -> GroupRates:
    schedule = scaled(given, factor)
    used = {s.step: float(schedule.rates(s.position)) for s in track if s.step <= schedule.steps}
    return GroupRates(schedule, Coverage.WHOLE_RUN, used | rates.used, rates.momentum)


def differs(given: Schedule, saved: Schedule) -> bool:
    at = np.linspace(1, saved.steps, 200).round()
    return abs(given.steps - saved.steps) > 1 or not np.allclose(
        given.rates(at), saved.rates(at), rtol=_SLACK, atol=_SLACK * saved.lr
    )
