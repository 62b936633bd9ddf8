"""The rates of all of a run's parameter groups: from the files first, else from the user."""

from __future__ import annotations

from dataclasses import replace

from ulpfreeze.trajectory import given_schedule, rates
from ulpfreeze.trajectory.rates import Rates, Seen
from ulpfreeze.trajectory.saved import Saved, number
from ulpfreeze.trajectory.schedule import Schedule

GroupId = tuple[int, int]  # optimizer, group
FLAGS = "--lr, --steps, --schedule and --warmup, or --lr-file"


def group_rates(
    saves: list[Saved], given: Schedule | None, notes: list[str]
) -> dict[GroupId, Rates]:
    """The first entry is the first group's, and is there even if no optimizer was saved."""
    tracks = _tracks(saves) or {(0, 0): []}
    first = next(iter(tracks.values()))
    last = max(saves[-1].step or 1, 1)
    total = next((saved.total_steps for saved in reversed(saves) if saved.total_steps), None)
    logged = {step: rate for saved in saves for step, rate in saved.logged.items()}
    plans = next((saved.plans for saved in reversed(saves) if saved.plans), [])
    fitting = [plan for plan, _ in rates.fitting_plans(plans, first, logged)]
    if plans and plans[0].declared and not fitting:
        notes.append(f"The saved rates do not follow {plans[0].source}, which is set aside.")

    def from_files(group: int, track: list[Seen]) -> Rates:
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

    found: dict[GroupId, Rates] = {}
    alike: dict[object, Rates] = {}  # a run can have a group for each tensor
    for key, track in tracks.items():
        marks = key[0], *((s.step, s.lr, number(s.options.get("initial_lr"))) for s in track)
        found[key] = alike[marks] = alike.get(marks) or from_files(key[1], track)
    if given is not None:
        found = _with_given(found, tracks, logged, given, last, notes)
    for result in found.values():
        if result.note:
            reach = "Nothing is known past the last checkpoint"
            notes.append(f"{result.note}. {reach}; for the whole schedule, give {FLAGS}.")
    return found


def _with_given(
    found: dict[GroupId, Rates],
    tracks: dict[GroupId, list[Seen]],
    logged: dict[int, float],
    given: Schedule,
    last: int,
    notes: list[str],
) -> dict[GroupId, Rates]:
    first, lead = next(iter(tracks.values())), next(iter(found.values()))
    if lead.whole and lead.schedule is not None:
        if given_schedule.differs(given, lead.schedule):
            notes.append(
                f"The schedule that you gave ({given.describe()}) contradicts the run's own "
                f"({lead.schedule.describe()}), which is used instead."
            )
        return found

    def against(track: list[Seen], factor: float = 1) -> str | None:
        shrunk = [replace(seen, lr=seen.lr / factor) for seen in track] if factor else []
        own = logged if track is first and factor == 1 else {}
        return given_schedule.contradiction(given, shrunk, own)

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
    given = given_schedule.aligned(given, reference)
    for key, track in tracks.items():
        factor = _ratio(track, reference)
        if not found[key].whole and not against(track, factor):
            found[key] = given_schedule.filled(found[key], given, factor, track)
    return found


def _tracks(saves: list[Saved]) -> dict[GroupId, list[Seen]]:
    tracks: dict[GroupId, list[Seen]] = {}
    for saved in saves:
        for index, optimizer in enumerate(saved.optimizers):
            for place, group in enumerate(optimizer.groups):
                lr = number(group.options.get("lr"))
                if saved.step and lr is not None and group.keys:
                    seen = Seen(saved.step, lr, group.options, optimizer, saved.epoch is not None)
                    tracks.setdefault((index, place), []).append(seen)
    return tracks


def _ratio(track: list[Seen], reference: list[Seen]) -> float:
    if track is reference:
        return 1
    ours, theirs = (number(t[-1].options.get("initial_lr")) for t in (track, reference))
    if ours is not None and theirs:
        return ours / theirs
    saved = {seen.step: seen.lr for seen in reference}
    return next((seen.lr / saved[seen.step] for seen in track if saved.get(seen.step)), 1)


def _follows(track: list[Seen], reference: list[Seen], ratio: float) -> list[bool]:
    saved = {seen.step: seen.lr * ratio for seen in reference}
    return [bool(rates.close(s.lr, saved.get(s.step, -1), s.lr)) for s in track]
