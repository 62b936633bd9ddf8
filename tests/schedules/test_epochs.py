"""A log's steps may start again in each epoch, which must not be mistaken for a resumed run."""

import numpy as np
import pytest

from ulpfreeze import InputError, Schedule

RUN = np.arange(1, 2001)


def constant(step):
    return 1e-3


def falling(step):
    return 1e-3 * (1 - step / 2001)


def by_epoch(step, first=1):
    epoch, within = divmod(step - 1, 500)
    return f"{epoch + first},{within + first}"


@pytest.fixture
def read(tmp_path):
    def run(header, steps, cells, lr):
        rows = [f"{cells(step)},{lr(step)}" for step in steps]
        (tmp_path / "lr.csv").write_text("\n".join([header, *rows]))
        return Schedule.from_file(tmp_path / "lr.csv")

    return run


@pytest.mark.parametrize("lr", [constant, falling])
@pytest.mark.parametrize(
    ("steps", "cells"),
    [
        pytest.param(RUN, by_epoch, id="from 1"),
        pytest.param(RUN, lambda step: by_epoch(step, 0), id="from 0"),
        pytest.param(RUN, lambda step: by_epoch(step).replace(",", "/4,"), id="epoch 2 of 4"),
        pytest.param(RUN[:1750], by_epoch, id="a short last epoch"),
        pytest.param(RUN[::-1], by_epoch, id="newest first"),
        pytest.param([*RUN[:1200], *RUN[900:]], by_epoch, id="resumed"),
    ],
)
def test_the_epochs_are_added_up(read, steps, cells, lr):
    schedule = read("epoch,step,lr", steps, cells, lr)
    assert schedule.steps == max(steps)
    np.testing.assert_allclose(schedule.rates(steps), list(map(lr, steps)))
    assert "epochs added up" in schedule.source


@pytest.mark.parametrize("lr", [constant, falling])
@pytest.mark.parametrize(
    ("header", "steps", "cells"),
    [
        pytest.param("epoch,step,lr", RUN[9::10], by_epoch, id="each tenth step"),
        pytest.param("epoch,step,lr", RUN[29::30], by_epoch, id="no divisor of the epoch"),
        pytest.param("epoch,step,lr", RUN[499::500], by_epoch, id="a row an epoch"),
        pytest.param("epoch,step,lr", RUN[1000:], by_epoch, id="the later epochs"),
        pytest.param("step,lr", RUN, lambda step: (step - 1) % 500, id="no epoch column"),
        pytest.param("step,lr", RUN[29::30], lambda step: step % 500, id="sparse, no epochs"),
    ],
)
def test_epochs_of_unknown_length_ask_for_the_global_step(read, header, steps, cells, lr):
    with pytest.raises(InputError, match=r"line \d+.*start again.*global.step"):
        read(header, steps, cells, lr)


@pytest.mark.parametrize("lr", [constant, falling])
@pytest.mark.parametrize(
    "epoch", [lambda step: step // 500, lambda step: round(step / 500, 1), lambda step: ""]
)
@pytest.mark.parametrize(
    "steps",
    [
        pytest.param([1, *RUN[99::100]], id="straight"),
        pytest.param([*RUN[:1200], *RUN[900:]], id="resumed"),
        pytest.param([100, 200, 300, *RUN[199::100]], id="resumed early"),
        pytest.param([*RUN[:700], *RUN], id="started again"),
    ],
)
def test_global_steps_are_left_alone(read, steps, epoch, lr):
    schedule = read("epoch,step,lr", steps, lambda step: f"{epoch(step)},{step}", lr)
    assert schedule.steps == 2000
    np.testing.assert_allclose(schedule.rates(steps), list(map(lr, steps)))


def test_a_global_step_column_is_preferred(read):
    schedule = read(
        "epoch,step,global_step,lr", RUN[9::10], lambda s: f"{by_epoch(s)},{s}", falling
    )
    assert schedule.steps == 2000
