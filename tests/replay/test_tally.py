import numpy as np

from ulpfreeze.replay.tally import IDLE, Sums, Tally


def test_merged_states_equal_the_whole_however_it_was_split():
    rng, names, sizes = np.random.default_rng(0), ("a", "b", "c"), np.array([9, 9, 9])
    idle, sweeps = rng.integers(0, 9, (6, 3)).astype(float), rng.random((2, 6, 23))
    idle[:, 1], idle[-1, 0] = 9, 9  # b never trains, and a is idle at the last step
    whole = Tally()
    for tensors, sweep in zip(([2, 0], [1]), sweeps, strict=True):
        part, group = Tally(), tuple(names[i] for i in tensors)
        for steps in np.split(np.arange(6), [1, 4]):
            columns = {IDLE: idle[steps][:, tensors]}
            part.merge([Sums(group, sizes[tensors], steps + 1, columns, sweep=sweep[steps])])
        whole.merge(part.state())
        if len(group) == 2:
            assert part.latest() == (6, 18, {IDLE: 9 + idle[-1, 2]})

    totals = whole.totals(names)
    assert (totals.names, totals.steps.tolist()) == (names, [1, 2, 3, 4, 5, 6])
    np.testing.assert_array_equal(totals.columns[IDLE], idle)
    np.testing.assert_array_equal(totals.sweep, sweeps.sum(axis=0))
    assert totals.trained().tolist() == [True, False, True]
