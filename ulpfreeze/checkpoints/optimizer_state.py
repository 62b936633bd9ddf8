"""Join a run's optimizer state, matched to its tensors, with the rates that its steps used."""

from collections import defaultdict
from collections.abc import Iterator

from ulpfreeze.checkpoints.checkpoint import (
    Checkpoint,
    RawCheckpoint,
    RawOptimizer,
    SavedRun,
    Saves,
)
from ulpfreeze.checkpoints.learning_rates import FLAGS, GroupId, GroupRates, group_rates
from ulpfreeze.checkpoints.matching import Match, Slot, match, never_moves
from ulpfreeze.errors import abbreviate_names
from ulpfreeze.rules import ADAM, UNKNOWN, footprint_of, rounding_in, rule_for
from ulpfreeze.schedules.schedule import Schedule, stopped
from ulpfreeze.stream.tensor_names import Reason
from ulpfreeze.support.arrays import as_number, identical
from ulpfreeze.support.files import as_input_error

_BF16_STATE = "The optimizer's state is bf16: updates are good to about 1%."


def add_recipe(run: SavedRun, saves: Saves, given: Schedule | None) -> None:
    with as_input_error(saves[-1].path):
        rates = group_rates(saves, given, run.recipe_notes)
        main = next(iter(rates.values()))
        run.schedule, run.coverage = main.schedule, main.coverage
        _name_optimizer(run, saves)
        matches = _matches(run, saves)
        _leave_out_untrained(run, saves, list(matches.values()))
        stops = _stops([saved for saved in saves if id(saved) in matches][-2:], matches)
    earlier: list[RawOptimizer] = []
    for saved, checkpoint in zip(saves, run.checkpoints, strict=True):
        if id(saved) in matches:
            with as_input_error(saved.path):
                _add_last_updates(run, checkpoint, saved, earlier, matches[id(saved)], rates, stops)
            earlier = saved.optimizers
    for name, step in stops.items():
        if (schedule := run.tensor_schedules.get(name, run.schedule)) is not None:
            run.tensor_schedules[name] = stopped(schedule, step)
    for step in sorted(set(stops.values())):
        names = abbreviate_names(name for name in stops if stops[name] == step)
        run.recipe_notes.append(f"Idle from step {step + 1:,}, having left training: {names}.")
    run.rebuild_notes = list(_rebuild_notes(run))


def _stops(last: Saves, matches: dict[int, Match]) -> dict[str, int]:
    """The last step of each tensor that took none between the last two saves."""
    if len(last) < 2 or matches[id(last[0])] is not matches[id(last[1])]:
        return {}
    counts = [[optimizer.count() for optimizer in saved.optimizers] for saved in last]
    stops = {}
    for slot, name in matches[id(last[1])].names.items():
        before, now = (saved.optimizers[slot.optimizer].steps_of(slot.key) for saved in last)
        if now and now == before and counts[0][slot.optimizer] < counts[1][slot.optimizer]:
            stops[name] = max(now + (last[1].step or 0) - counts[1][slot.optimizer], 1)
    return stops


def _rebuild_notes(run: SavedRun) -> Iterator[str]:
    """One note for each cause, with the tensors and steps unless it holds for all."""
    weights = run.checkpoints[-1].weights
    failures = [failure for c in run.checkpoints for failure in c.not_rebuilt.items()]
    for cause in dict.fromkeys(why for _, why in failures):
        names = dict.fromkeys(name for name, why in failures if why == cause)
        steps = [c.step for c in run.checkpoints if cause in c.not_rebuilt.values()]
        which = f" for {abbreviate_names(names)}" if len(names) < len(weights) else ""
        when = f" at step {abbreviate_names(steps)}" if len(steps) < len(run.checkpoints) else ""
        yield f"The last update is not rebuilt{which}{when}: {cause}."


def _name_optimizer(run: SavedRun, saves: Saves) -> None:
    saved = next((saved for saved in reversed(saves) if saved.optimizers), saves[-1])
    groups = [group for optimizer in saved.optimizers for group in optimizer.groups if group.keys]
    settings = saved.optimizers[0].low_precision_settings() if saved.optimizers else {}
    run.rounding = str(settings.get("rounding") or rounding_in([g.options for g in groups]))
    plain = bool(groups) and all(rule_for(group).rounds_to_nearest(group) for group in groups)
    run.rounding_known = plain or bool(settings) or run.rounding != "nearest"
    run.footprint, run.trainer = footprint_of(groups), saved.trainer
    run.format = str(settings["format"]) if "format" in settings else None
    if groups:
        rules = set(map(rule_for, groups))
        run.rule = rules.pop() if len(rules) == 1 else UNKNOWN
        run.betas = next(
            (g.betas for g in groups if rule_for(g).name == ADAM.name), groups[0].betas
        )
        run.fp32_state = all(rule_for(group).keeps_fp32_state(group) for group in groups)
    elif saved.betas:
        run.rule, run.betas = ADAM, saved.betas


def _matches(run: SavedRun, saves: Saves) -> dict[int, Match]:
    """By the id of each save that has taken a step. Saves with the same groups share a match."""
    alike = defaultdict(list)
    for saved in saves:
        if saved.optimizers and saved.step != 0:
            keys = tuple(tuple(tuple(g.keys) for g in o.groups) for o in saved.optimizers)
            names = tuple(tuple(optimizer.names.values()) for optimizer in saved.optimizers)
            alike[keys, names, tuple(saved.tensors)].append(saved)
    matches: dict[int, Match] = {}
    for members in alike.values():
        weights = [name for name in run.checkpoints[-1].weights if name in members[-1].tensors]
        matches |= dict.fromkeys(map(id, members), match(members, saves, weights, run.ties))
    return matches


def _leave_out_untrained(run: SavedRun, saves: Saves, matches: list[Match]) -> None:
    if not matches:
        return
    reasons = dict.fromkeys(matches[-1].buffers, Reason.BUFFER)
    for name in set.intersection(*(matched.untrained for matched in matches)):
        old, new = run.checkpoints[0].weights.get(name), run.checkpoints[-1].weights[name]
        # A script may have saved only one of its optimizers.
        if saves[-1].every_optimizer or (len(saves) > 1 and never_moves(name, saves)):
            reasons[name] = Reason.NOT_TRAINED
        elif old is None or len(saves) == 1 or identical(old, new):
            reasons[name] = Reason.NO_OPTIMIZER
    if reasons.keys() >= run.checkpoints[-1].weights.keys():
        return
    reasons |= {n: Reason.LAYER_NOT_TRAINED for n in matches[-1].assumed if n in reasons}
    sizes = {name: weight.size for name, weight in run.checkpoints[-1].weights.items()}
    share = sum(sizes.get(name, 0) for name in reasons) / max(1, sum(sizes.values()))
    if share > 0.1:
        run.recipe_notes.append(
            f"No saved optimizer holds state for {abbreviate_names(sorted(reasons))} "
            f"({share:.0%} of the values), so they are left out. They are buffers, "
            "are frozen on purpose, or have an optimizer that was not saved."
        )
    for checkpoint in run.checkpoints:
        for name in [name for name in checkpoint.weights if name in reasons]:
            del checkpoint.weights[name]
            checkpoint.left_out[name] = reasons[name]


def _add_last_updates(
    run: SavedRun,
    checkpoint: Checkpoint,
    saved: RawCheckpoint,
    earlier: list[RawOptimizer],
    matched: Match,
    rates: dict[GroupId, GroupRates],
    stops: dict[str, int],
) -> None:
    slots = {name: slot for slot, name in matched.names.items() if slot.live}
    counts = [optimizer.count() for optimizer in saved.optimizers]
    rules = {id(g): rule_for(g) for optimizer in saved.optimizers for g in optimizer.groups}
    obstacles = [rules[id(g)].obstacle(g) for o in saved.optimizers for g in o.groups if g.keys]
    unmatched = next(iter(obstacles), None) if all(obstacles) else None
    unmatched = unmatched or "no optimizer state could be matched to them with certainty. " + (
        matched.remedy or "Giving the optimizer model.named_parameters() saves their names"
    )
    step = saved.step or 0
    for name, weight in checkpoint.weights.items():
        if (slot := slots.get(name)) is None:
            checkpoint.not_rebuilt[name] = unmatched
            continue
        optimizer = saved.optimizers[slot.optimizer]
        before = earlier[slot.optimizer] if slot.optimizer < len(earlier) else None
        group = optimizer.groups[slot.group]
        group_rate = rates.get((slot.optimizer, slot.group), GroupRates())
        rule, state = rules[id(group)], optimizer.state.get(slot.key, {})
        run.tensor_rules[name] = rule
        if optimizer.has_master(slot.key):
            run.mastered.add(name)
        if (mask := rule.has_gradient(state)) and mask.shape == weight.shape:
            checkpoint.has_gradient[name] = None if _is_frozen(slot, optimizer, before) else mask
        if group_rate.schedule is not None and group_rate.schedule != run.schedule:
            run.tensor_schedules[name] = group_rate.schedule
        if decay := rule.weight_decay(group):
            run.weight_decay[name] = decay
        idle = step > stops.get(name, step)
        if cause := rule.obstacle(group):
            pass
        elif not step:
            cause = "the checkpoint does not say its step. Name it by that, such as step_1000"
        elif step not in group_rate.used:
            cause = f"the rate that the step used is not known. Give {FLAGS}"
        elif "max_momentum" in group.options and step not in group_rate.momentum:
            cause = "a scheduler cycles the momentum, and its state was not saved"
        elif not (idle or _took_last_step(slot.key, optimizer, before, counts[slot.optimizer])):
            cause = "they miss some steps, and may have missed the last"
        else:
            lr, momentum = group_rate.used[step] * (not idle), group_rate.momentum.get(step)
            update = rule.last_update(group, state, lr, momentum)
            if update is None or update.exp_avg.shape != weight.shape:
                cause = "their optimizer state is incomplete"
            elif (dtype := update.exp_avg.dtype) not in ("float32", "float64", "bfloat16"):
                cause = f"their optimizer state is saved in {dtype}, which underflows"
            else:
                checkpoint.last_updates[name] = update
                if dtype == "bfloat16":
                    run.recipe_notes.append(_BF16_STATE)
        if cause:
            checkpoint.not_rebuilt[name] = cause


def _is_frozen(slot: Slot, optimizer: RawOptimizer, before: RawOptimizer | None) -> bool:
    """Whether the tensor is held still on purpose: its rate alone is 0, or it takes no steps."""
    rates = [as_number(group.options.get("lr")) for group in optimizer.groups]
    if rates[slot.group] == 0 and any(rates):
        return True
    count = optimizer.steps_of(slot.key)
    return before is not None and count is not None and count == before.steps_of(slot.key)


def _took_last_step(key: str, now: RawOptimizer, before: RawOptimizer | None, most: int) -> bool:
    """Whether it surely did: optimizers skip a tensor with no gradient. `most` is `now.count()`."""
    if not now.state.get(key):
        return False
    count = now.steps_of(key)
    if count is None or count == most:
        return True
    return before is not None and most - count == before.count() - (before.steps_of(key) or 0)
