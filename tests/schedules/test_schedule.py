import json
import pickle

import numpy as np
import pytest
import torch
from torch.optim import lr_scheduler as lrs

from ulpfreeze.errors import InputError
from ulpfreeze.schedules.schedule import Schedule


@pytest.mark.parametrize(
    ("schedule", "scheduler"),
    [
        (Schedule(1, 20, min_lr=0.1), lambda o: lrs.CosineAnnealingLR(o, 20, 0.1)),
        (Schedule(1, 20, "linear"), lambda o: lrs.LinearLR(o, 1, 0, 20)),
        (Schedule(1, 20, "exponential", min_lr=0.9**20), lambda o: lrs.ExponentialLR(o, 0.9)),
        (Schedule(1, 20, "constant", 4), lambda o: lrs.LambdaLR(o, lambda n: min(n / 4, 1))),
        (Schedule(1, 20, "wsd"), lambda o: lrs.LambdaLR(o, lambda n: min(1, (20 - n) / 4))),
        (
            Schedule(1, 20, "wsd", 2, decay_steps=10),
            lambda o: lrs.LambdaLR(o, lambda n: min(n / 2, 1, (20 - n) / 10)),
        ),
    ],
)
def test_learning_rates_match_torchs_schedulers(schedule, scheduler):
    optimizer = torch.optim.SGD([torch.zeros(1)], 1.0)
    scheduler, used = scheduler(optimizer), []
    for _ in range(20):
        used.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step()
    np.testing.assert_allclose(schedule.rates(np.arange(1, 21)), used, atol=1e-12)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"lr": -1}, "lr"),
        ({"lr": 0}, "lr"),
        ({"lr": float("nan")}, "lr"),
        ({"steps": 0}, "steps"),
        ({"steps": 2.5}, "steps"),
        ({"steps": 1e30}, "steps"),
        ({"warmup": 10**400}, "warmup"),
        ({"lr": 10**400}, "lr"),
        ({"kind": "cos"}, "kind"),
        ({"warmup": 101}, "warmup"),
        ({"min_lr": 0.1}, "min_lr"),
        ({"kind": "exponential"}, "min_lr"),
        ({"decay_steps": 5}, "decay_steps"),
        ({"kind": "wsd", "decay_steps": 99, "warmup": 2}, "decay_steps"),
    ],
)
def test_impossible_arguments_are_named(change, named):
    with pytest.raises(InputError, match=named):
        Schedule(**{"lr": 1e-3, "steps": 100} | change)


def test_points_are_interpolated():
    schedule = Schedule.from_points([30, 10], [0.1, 0.3])
    np.testing.assert_allclose(schedule.rates([1, 20, 99]), [0.3, 0.2, 0.1])
    assert schedule.steps == 30 and "interpolated" in schedule.describe()
    assert pickle.loads(pickle.dumps(schedule)) == schedule
    with pytest.raises(InputError, match="count from 0"):
        Schedule.from_points([0, 1], [1, 1])


ROWS = [(500, 0.001), (1000, 0.0005), (1500, 2e-05)]
CLEAN = Schedule.from_points(*zip(*ROWS, strict=True))


def lines(header, row):
    return header + "\n" + "".join(row.format(step, lr) + "\n" for step, lr in ROWS)


def read(tmp_path, text, **options):
    (tmp_path / "lr.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    return Schedule.from_file(tmp_path / "lr.csv", **options)


@pytest.mark.parametrize(
    "text",
    [
        lines("step,lr", "{},{}"),
        lines("", "{} {}"),
        lines("Wall time,Step,Value", "1.7e9,{},{}"),
        lines('"Step","a - train/learning_rate","a - train/learning_rate__MAX"', '"{}","{}","9"'),
        lines("_step,train/global_step,train/learning_rate", "0,{},{}"),
        lines("step,lr-AdamW/pg1,lr-AdamW/pg2,lr-AdamW-momentum", "{0},{1},{1},0.9"),
        lines("tag,step,value", "loss,{0},3\nlr,{0},{1}"),
        lines("Learning rate\tStep", "{1}\t{0}").encode("utf-16"),
        "\ufeffLR sweep;;\r\n\r\nStep;Loss;LR\r\n500;2,5;0,001\r\n;;\r\n700;2;\r\n"
        "1.000;2;0,0005\r\n1.500;2;2,0E-05\r\n",
        'step,lr\n500,"0,001"\n"1,000","0,0005"\n"1,500",2e-5\n500,0.001\n',
        json.dumps([[1.7e9, *row] for row in ROWS]),
        json.dumps({"log_history": [{"step": s, "learning_rate": r} for s, r in ROWS] + [{}]}),
        json.dumps({"step": [500, 1000, 1500], "lr": [0.001, 0.0005, 2e-05]}),
        json.dumps(dict(ROWS)),
        lines("", '{{"step": {}, "lr": {}}}'),
    ],
)
def test_exports_read_like_a_clean_file(tmp_path, text):
    assert read(tmp_path, text) == CLEAN


@pytest.mark.parametrize("first", [0, 49])
def test_steps_that_count_from_zero_are_shifted_and_described(tmp_path, first):
    schedule = read(
        tmp_path, "step,lr\n" + "".join(f"{first + 50 * i},{3 - i}\n" for i in range(3))
    )
    assert (schedule.steps, schedule.rates(first + 51)) == (first + 101, 2)
    assert "count from 0" in schedule.describe()


def test_a_bare_column_has_a_row_for_each_step(tmp_path):
    assert read(tmp_path, "0,002\n0,001\n") == Schedule.from_points([1, 2], [0.002, 0.001])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "is empty"),
        ("step,loss\n1,2\n", "no column of learning rates"),
        ("step,lr\n", "no learning rates"),
        ("epoch,lr\n1,0.1\n", "counts epochs"),
        ("x,lr\n100,0.1\n", "no column of steps"),
        ("Step,Value\n1,3.2\n", "like a loss"),
        ("step,lr-a,lr-b\n1,0.1,0.2\n", "several columns of learning rates"),
        ("run,step,lr\na,1,0.1\nb,2,0.1\n", "several runs"),
        ("step,lr\n1,0.2\n2,0.1\n1,0.3\n", "line 4.*a different learning rate"),
        ("step,lr\n1,9\n3,8\n5,7\n2,3\n4,2\n6,1\n", "line 5: the steps start again"),
        ("step,lr\n1,0,001\n", "more cells than the header"),
        ("step;lr\n1.000;0,1\n2.000;0,1\n", "thousands separator"),
        ("step,lr\n1,0.1\n2,-0.1\n", "line 3: '-0.1' is not a learning rate"),
        ("step,lr\n1.5,0.1\n", "not a whole number"),
        ('[{"step": 1', "not valid JSON"),
    ],
)
def test_ambiguous_files_are_refused(tmp_path, text, cause):
    with pytest.raises(InputError, match=rf"lr\.csv.*{cause}"):
        read(tmp_path, text)


def test_a_column_can_be_chosen(tmp_path):
    assert read(tmp_path, lines("step,lr-a,lr-b", "{},0.1,{}"), column="lr-b") == CLEAN


@pytest.mark.parametrize(
    ("encoding", "title"),
    [
        *((name, "Größe") for name in ("utf-8-sig", "utf-16-le", "utf-16-be", "utf-32", "cp1252")),
        *(("cp1251", "Скорость"), ("shift_jis", "学習率のログ"), ("gbk", "学习率")),
        ("utf-8", "学习率：第一次微调（勿删）"),  # noqa: RUF001
    ],
)
def test_the_encoding_makes_no_difference(tmp_path, encoding, title):
    assert read(tmp_path, f"{title}\n{lines('step,lr', '{},{}')}".encode(encoding)) == CLEAN


def test_a_cp1252_column_name_and_no_break_spaces_are_read(tmp_path):
    text = "step;taux élevé\r\n500;0,001\r\n1\xa0000;0,0005\r\n1\xa0500;2,0E-05\r\n"
    (tmp_path / "lr.csv").write_bytes(text.encode("cp1252"))
    assert Schedule.from_file(tmp_path / "lr.csv", column="taux élevé") == CLEAN


def test_a_column_can_be_chosen_in_chinese_excels_encoding(tmp_path):
    text = lines("step,损失,学习率", "{},2.5,{}")
    assert read(tmp_path, text.encode("gbk"), column="学习率") == CLEAN


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("step,lr", "{},"),
        ("step,lr", "{}"),
        ("lr,step", ",{}"),
        ("epoch,step,lr", "0,{},"),
        ("step,loss,lr", "{},2,"),
        ("step;lr", "{};"),
        ("step\tlr", "{}\t"),
        ("step lr", "{} "),
        ("", "{},"),
        ("", '{{"step": {}, "lr": null}}'),
    ],
)
def test_an_empty_lr_column_is_refused(tmp_path, header, row):
    with pytest.raises(InputError, match="column is empty"):
        read(tmp_path, lines(header, row))
