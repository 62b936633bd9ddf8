"""Add optimizer state to a run: update rules, learning rates, and each checkpoint's last update."""

from collections import defaultdict
from collections.abc import Iterator

from ulpfreeze.checkpoints.checkpoint import (
    Checkpoint,
    RawCheckpoint,
    RawOptimizer,
    SavedRun,
)
from ulpfreeze.checkpoints.learning_rates import FLAGS, GroupId, GroupLrs, group_lrs
from ulpfreeze.checkpoints.matching import Match, match, never_moves
from ulpfreeze.checkpoints.slots import Slot
from ulpfreeze.errors import abbreviate_names
from ulpfreeze.rules import (
    ADAM,
    FIX_ROUNDING_KEY,
    FIX_STEPS_KEY,
    FIX_VERSION_KEY,
    UNKNOWN,
    footprint_of,
    rounding_in,
    rule_for,
)
from ulpfreeze.schedules.schedule import Schedule, stopped
from ulpfreeze.stream.tensor_names import Reason
from ulpfreeze.support.arrays import as_number, identical
from ulpfreeze.support.files import as_input_error

_BF16_STATE = (
    "The optimizer state is in bf16, so the updates rebuilt from it are accurate to about 1%."
)


def add_optimizer_state(
    run: SavedRun, raw_checkpoints: list[RawCheckpoint], given: Schedule | None
) -> None:
    """Fill in `run` from the saved optimizers. `given` is the user's schedule, if any."""
    with as_input_error(raw_checkpoints[-1].path):
        lrs = group_lrs(raw_checkpoints, given, run.recipe_notes)
        main = next(iter(lrs.values()))
        run.schedule, run.coverage = main.schedule, main.coverage
        _describe_optimizer(run, raw_checkpoints)
        matches = _matches(run, raw_checkpoints)
        _leave_out_untrained(run, raw_checkpoints, list(matches.values()))
        last_trained = _last_trained_steps(
            [saved for saved in raw_checkpoints if id(saved) in matches][-2:], matches
        )
    earlier: list[RawOptimizer] = []
    for saved, checkpoint in zip(raw_checkpoints, run.checkpoints, strict=True):
        if id(saved) in matches:
            with as_input_error(saved.path):
                _add_last_updates(
                    run, checkpoint, saved, earlier, matches[id(saved)], lrs, last_trained
                )
            earlier = saved.optimizers
    for name, step in last_trained.items():
        if (schedule := run.tensor_schedules.get(name, run.schedule)) is not None:
            run.tensor_schedules[name] = stopped(schedule, step)
    for step in sorted(set(last_trained.values())):
        names = abbreviate_names(name for name in last_trained if last_trained[name] == step)
        run.recipe_notes.append(
            "These tensors stopped training, so their updates are zero (idle) from step "
            f"{step + 1:,}: {names}."
        )
    run.rebuild_notes = list(_rebuild_notes(run))


def _last_trained_steps(last_two: list[RawCheckpoint], matches: dict[int, Match]) -> dict[str, int]:
    """Return the last step of each tensor that took no step between the last two checkpoints."""
    if len(last_two) < 2:
        return {}
    earlier, later = last_two
    if matches[id(earlier)] is not matches[id(later)]:
        return {}
    earlier_counts = [optimizer.count() for optimizer in earlier.optimizers]
    later_counts = [optimizer.count() for optimizer in later.optimizers]
    last_trained = {}
    for slot, name in matches[id(later)].names.items():
        index = slot.optimizer
        before = earlier.optimizers[index].steps_of(slot.key)
        now = later.optimizers[index].steps_of(slot.key)
        if now and now == before and earlier_counts[index] < later_counts[index]:
            last_trained[name] = max(now + (later.step or 0) - later_counts[index], 1)
    return last_trained


def _rebuild_notes(run: SavedRun) -> Iterator[str]:
    """Yield a note for each cause of failure, naming tensors and steps unless it holds for all."""
    weights = run.checkpoints[-1].weights
    failures = [failure for c in run.checkpoints for failure in c.not_rebuilt.items()]
    for cause in dict.fromkeys(why for _, why in failures):
        names = dict.fromkeys(name for name, why in failures if why == cause)
        steps = [c.step for c in run.checkpoints if cause in c.not_rebuilt.values()]
        which = f" for {abbreviate_names(names)}" if len(names) < len(weights) else ""
        when = f" at step {abbreviate_names(steps)}" if len(steps) < len(run.checkpoints) else ""
        yield f"The last update could not be rebuilt from optimizer state{which}{when}: {cause}."


def _describe_optimizer(run: SavedRun, raw_checkpoints: list[RawCheckpoint]) -> None:
    saved = next(
        (saved for saved in reversed(raw_checkpoints) if saved.optimizers), raw_checkpoints[-1]
    )
    groups = [group for optimizer in saved.optimizers for group in optimizer.groups if group.keys]
    settings = saved.optimizers[0].low_precision_settings() if saved.optimizers else {}
    run.rounding = str(settings.get("rounding") or rounding_in([g.options for g in groups]))
    # If `fix` took only some of the steps, the weights must show whether updates were lost.
    steps = max([saved.step or 0, *(optimizer.count() for optimizer in saved.optimizers)])
    if groups and steps and all(group.number(FIX_STEPS_KEY) == steps for group in groups):
        run.rounding = (
            "kahan" if groups[0].options.get(FIX_ROUNDING_KEY) == "kahan" else "stochastic"
        )
    rounds_to_nearest = bool(groups) and all(
        rule_for(group).rounds_to_nearest(group) and FIX_VERSION_KEY not in group.options
        for group in groups
    )
    run.rounding_known = rounds_to_nearest or bool(settings) or run.rounding != "nearest"
    run.footprint, run.trainer = footprint_of(groups), saved.trainer
    run.format = str(settings["format"]) if "format" in settings else None
    if groups:
        rules = set(map(rule_for, groups))
        run.rule = rules.pop() if len(rules) == 1 else UNKNOWN
        run.betas = next(
            (g.betas for g in groups if rule_for(g).uses_adam_moments), groups[0].betas
        )
        run.fp32_state = all(rule_for(group).keeps_fp32_state(group) for group in groups)
    elif saved.betas:
        run.rule, run.betas = ADAM, saved.betas


def _matches(run: SavedRun, raw_checkpoints: list[RawCheckpoint]) -> dict[int, Match]:
    """Match state to tensors, keyed by the `id` of each checkpoint that has taken a step.

    Checkpoints with the same parameter groups share one match.
    """
    by_structure = defaultdict(list)
    for saved in raw_checkpoints:
        if saved.optimizers and saved.step != 0:
            keys = tuple(tuple(tuple(g.keys) for g in o.groups) for o in saved.optimizers)
            names = tuple(tuple(optimizer.names.values()) for optimizer in saved.optimizers)
            by_structure[keys, names, tuple(saved.tensors)].append(saved)
    matches: dict[int, Match] = {}
    for members in by_structure.values():
        weights = [name for name in run.checkpoints[-1].weights if name in members[-1].tensors]
        matches |= dict.fromkeys(
            map(id, members), match(members, raw_checkpoints, weights, run.ties)
        )
    return matches


def _leave_out_untrained(
    run: SavedRun, raw_checkpoints: list[RawCheckpoint], matches: list[Match]
) -> None:
    if not matches:
        return
    reasons = dict.fromkeys(matches[-1].buffers, Reason.BUFFER)
    for name in set.intersection(*(matched.untrained for matched in matches)):
        old, new = run.checkpoints[0].weights.get(name), run.checkpoints[-1].weights[name]
        # A script may have saved only one of its optimizers.
        if raw_checkpoints[-1].every_optimizer or (
            len(raw_checkpoints) > 1 and never_moves(name, raw_checkpoints)
        ):
            reasons[name] = Reason.NOT_TRAINED
        elif old is None or len(raw_checkpoints) == 1 or identical(old, new):
            reasons[name] = Reason.NO_OPTIMIZER
    if reasons.keys() >= run.checkpoints[-1].weights.keys():
        return
    reasons |= {n: Reason.LAYER_NOT_TRAINED for n in matches[-1].assumed if n in reasons}
    sizes = {name: weight.size for name, weight in run.checkpoints[-1].weights.items()}
    share = sum(sizes.get(name, 0) for name in reasons) / max(1, sum(sizes.values()))
    if share > 0.1:
        run.recipe_notes.append(
            f"No saved optimizer holds state for {abbreviate_names(sorted(reasons))} ({share:.0%} "
            "of the weights), so they are left out. They are buffers, are not trained, or have an "
            "optimizer that was not saved."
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
    lrs: dict[GroupId, GroupLrs],
    last_trained: dict[str, int],
) -> None:
    """Rebuild each weight's last update, or record in `not_rebuilt` why that is not possible.

    `earlier` holds the optimizers of the previous checkpoint that has any.
    """
    slots = {name: slot for slot, name in matched.names.items() if slot.trained}
    counts = [optimizer.count() for optimizer in saved.optimizers]
    rules = {id(g): rule_for(g) for optimizer in saved.optimizers for g in optimizer.groups}
    groups = [group for optimizer in saved.optimizers for group in optimizer.groups if group.keys]
    reasons = [rules[id(group)].why_not_rebuildable(group) for group in groups]
    unmatched = reasons[0] if reasons and all(reasons) else None
    if unmatched is None:
        advice = matched.advice or "Giving the optimizer model.named_parameters() saves their names"
        unmatched = f"the saved state could not be matched to the tensors with certainty. {advice}"
    step = saved.step or 0
    for name, weight in checkpoint.weights.items():
        if (slot := slots.get(name)) is None:
            checkpoint.not_rebuilt[name] = unmatched
            continue
        optimizer = saved.optimizers[slot.optimizer]
        before = earlier[slot.optimizer] if slot.optimizer < len(earlier) else None
        group = optimizer.groups[slot.group]
        known_lrs = lrs.get((slot.optimizer, slot.group), GroupLrs())
        rule, state = rules[id(group)], optimizer.state.get(slot.key, {})
        run.tensor_rules[name] = rule
        if optimizer.has_master(slot.key):
            run.mastered.add(name)
        if (mask := rule.has_gradient(state)) and mask.shape == weight.shape:
            checkpoint.has_gradient[name] = None if _is_frozen(slot, optimizer, before) else mask
        if known_lrs.schedule is not None and known_lrs.schedule != run.schedule:
            run.tensor_schedules[name] = known_lrs.schedule
        if decay := rule.weight_decay(group):
            run.weight_decay[name] = decay
        idle = step > last_trained.get(name, step)
        if cause := rule.why_not_rebuildable(group):
            pass
        elif not step:
            cause = (
                "the checkpoint does not say its step. Put the step in its name, such as step_1000"
            )
        elif step not in known_lrs.used:
            cause = f"the learning rate of that step is not known. Give {FLAGS}"
        elif "max_momentum" in group.options and step not in known_lrs.momentum:
            cause = "a scheduler cycles the momentum, and its state was not saved"
        elif not (idle or _took_last_step(slot.key, optimizer, before, counts[slot.optimizer])):
            cause = "the optimizer skips these tensors on some steps, and may have skipped the last"
        else:
            lr = 0.0 if idle else known_lrs.used[step]
            update = rule.last_update(group, state, lr, known_lrs.momentum.get(step))
            if update is None or update.exp_avg.shape != weight.shape:
                cause = "the saved state is incomplete"
            elif (dtype := update.exp_avg.dtype) not in ("float32", "float64", "bfloat16"):
                cause = f"the state is saved in {dtype}, in which small values underflow"
            else:
                checkpoint.last_updates[name] = update
                if dtype == "bfloat16":
                    run.recipe_notes.append(_BF16_STATE)
        if cause:
            checkpoint.not_rebuilt[name] = cause


def _is_frozen(slot: Slot, optimizer: RawOptimizer, before: RawOptimizer | None) -> bool:
    """Return True if the tensor is frozen on purpose: only its lr is 0, or it takes no steps."""
    lrs = [as_number(group.options.get("lr")) for group in optimizer.groups]
    if lrs[slot.group] == 0 and any(lrs):
        return True
    count = optimizer.steps_of(slot.key)
    return before is not None and count is not None and count == before.steps_of(slot.key)


def _took_last_step(
    key: str, now: RawOptimizer, before: RawOptimizer | None, optimizer_steps: int
) -> bool:
    """Return True if the tensor is known to have been updated in the optimizer's last step.

    Optimizers skip a tensor that has no gradient. `optimizer_steps` is `now.count()`.
    """
    if not now.state.get(key):
        return False
    count = now.steps_of(key)
    if count is None or count == optimizer_steps:
        return True
    if before is None:
        return False
    # It missed some steps. If it had missed as many at the previous checkpoint, it took all since.
    return optimizer_steps - count == before.count() - (before.steps_of(key) or 0)
