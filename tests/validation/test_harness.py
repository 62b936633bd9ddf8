import gzip
import struct
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch

import ulpfreeze
from ulpfreeze.errors import InputError
from validation import data, loop, recipes, results, studies
from validation.__main__ import main
from validation.context import Context
from validation.jobs import OutOfTime
from validation.recipes import Recipe
from validation.resume import Resume

TINY = Recipe(model="mlp", model_options={"hidden": [8]}, steps=12, batch=20, lr=1e-3, eval_size=40)


def weights(run):
    return torch.cat([p.detach().flatten() for p in run.model.parameters()])


def write_idx(path, array):
    header = bytes([0, 0, 8, array.ndim]) + struct.pack(f">{array.ndim}I", *array.shape)
    path.write_bytes(gzip.compress(header + array.astype(np.uint8).tobytes()))


def test_a_saved_run_is_skipped_until_its_configuration_changes(tmp_path):
    context, calls = Context("s", "cpu", "cpu", None, tmp_path), []

    def compute():
        calls.append(1)
        return {"x": np.array([1 / 3, np.nan])}

    first = context.run("a:b", compute, config={"seed": (1, 2)})
    assert first == context.run("a:b", compute, config={"seed": (1, 2)}) == {"x": [0.3333333, None]}
    assert len(calls) == 1
    context.run("a:b", compute, config={"seed": 2})
    replace(context, rerun=True).run("a:b", compute, config={"seed": 2})
    assert len(calls) == 3
    assert [path.name for path in tmp_path.iterdir()] == ["a_b.json"]
    record = results.load(tmp_path / "a_b.json")
    assert record["versions"]["torch"] == torch.__version__
    assert record["hardware"]["device"] == "cpu"


def test_benchmarks_run_only_when_named_and_always_again(tmp_path, monkeypatch, capsys):
    body = "def run(context):\n    context.run('r', lambda: {'x': 1}, config={})\n"
    (tmp_path / "made_study.py").write_text(body)
    (tmp_path / "made_timing.py").write_text("BENCHMARK = True\n" + body)
    monkeypatch.setattr(studies, "__path__", [str(tmp_path)])
    for argv in ([], [], ["made_timing"], ["made_timing"]):
        assert main([*argv, "--out", str(tmp_path)]) == 0
    printed = [line.split()[::2][:2] for line in capsys.readouterr().err.splitlines()]
    assert printed == [
        ["made_study:", "done"],
        ["made_study:", "already"],
        ["made_timing:", "done"],
        ["made_timing:", "done"],
    ]
    assert main(["other"]) == 2
    assert "made_study" in capsys.readouterr().err
    for name in studies.names():
        del sys.modules[f"validation.studies.{name}"]


def test_missing_data_or_scale_is_an_error(tmp_path):
    context = Context("s", "full", "cpu", None, tmp_path)
    with pytest.raises(InputError, match="--data"):
        context.text()
    with pytest.raises(InputError, match="no full scale: use one of smoke, cpu"):
        context.pick(smoke=1, cpu=2)
    with pytest.raises(InputError, match=r"tinyshakespeare\.txt is missing"):
        replace(context, data=tmp_path).text()
    with pytest.raises(InputError, match=r"t10k-images.* is missing"):
        replace(context, data=tmp_path).mnist()


def test_idx_files_are_read_split_and_checked(tmp_path):
    images = np.arange(10)[:, None, None] * np.full((28, 28), 25)
    write_idx(tmp_path / "t10k-images-idx3-ubyte.gz", images)
    write_idx(tmp_path / "t10k-labels-idx1-ubyte.gz", np.arange(10))
    found = data.mnist(tmp_path)
    assert (found.train[1].tolist(), found.held_out[1].tolist()) == (list(range(8)), [8, 9])
    assert found.held_out[0][1, 0, 5, 5] == pytest.approx((225 / 255 - 0.1307) / 0.3081)
    with pytest.raises(InputError, match="8 training images"):
        data.mnist(tmp_path, 9)
    path = tmp_path / "t10k-images-idx3-ubyte.gz"
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(InputError, match="not a valid IDX file"):
        data.mnist(tmp_path)


def test_text_targets_are_the_next_characters(tmp_path):
    (tmp_path / "t.txt").write_text("abcé" * 50, encoding="utf-8")
    text = data.text(tmp_path / "t.txt")
    for inputs, targets in (next(text.batches(5, 7, seed=0)), text.sample(True, 5, 7)):
        assert torch.equal(targets, (inputs + 1) % 4)


def test_label_noise_does_not_change_the_held_out_labels():
    clean = data.synthetic_images(train=2000)
    noisy = clean.with_label_noise(0.4, seed=0)
    assert (noisy.train[1] != clean.train[1]).float().mean() == pytest.approx(0.36, abs=0.02)
    assert torch.equal(noisy.held_out[1], clean.held_out[1])


@pytest.mark.parametrize(
    "recipe",
    [recipes.SMALL_GPT, recipes.DECODER, recipes.CNN, recipes.CNN_SGD],
    ids=lambda recipe: f"{recipe.model}-{recipe.optimizer}",
)
def test_the_standard_recipes_learn(recipe):
    source = data.help_topics() if recipe.context else data.synthetic_images()
    run = loop.train(recipe.shortened(15), source)
    assert run.evaluations[-1]["val_loss"] < run.losses[0] - 0.02


def test_the_data_seed_does_not_change_the_initial_weights():
    starts, ends = [], []
    for recipe in (TINY, TINY, replace(TINY, data_seed=1), replace(TINY, seed=1)):

        def keep(step, run):
            if step == 0:
                starts.append(weights(run))

        ends.append(weights(loop.train(recipe, data.synthetic_images(), after_step=keep)))
    assert [torch.equal(starts[0], w) for w in starts] == [True, True, True, False]
    assert [torch.equal(ends[0], w) for w in ends] == [True, True, False, False]


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"storage": "bf16", "rounding": "stochastic", "matrices_only": True},
        {"storage": "bf16", "rounding": "kahan", "dtype": "bfloat16"},
        {"storage": "bf16", "gaf": {"threshold": 0.5}, "micro_batches": 2, "matched": True},
        {"storage": "bf16", "optimizer": "cdrge", "optimizer_options": {"probes": 2}},
    ],
    ids=["fp32", "stochastic", "native", "gaf", "cdrge"],
)
def test_an_interrupted_run_resumes_to_the_same_result(changes, tmp_path, monkeypatch):
    monkeypatch.setattr(loop, "SAVE_SECONDS", 0.0)
    recipe, images = replace(TINY, **changes), data.synthetic_images()
    resume = Resume(tmp_path / "r", 0)

    def interrupt(step, run):
        if step == 7:
            raise TimeoutError

    with pytest.raises(TimeoutError):
        loop.train(recipe, images, after_step=interrupt, resume=resume)
    steps = []
    resumed = loop.train(
        recipe, images, after_step=lambda step, _: steps.append(step), resume=resume
    )
    whole = loop.train(recipe, images)
    assert steps[0] == 7
    assert torch.equal(weights(resumed), weights(whole))
    assert results.to_json_types(resumed.summary()) == results.to_json_types(whole.summary())


def step_by_step(recipe, folder, **options):
    """Train with a deadline that has passed, so that the run stops and resumes at every step."""
    for _ in range(recipe.steps - 1):
        with pytest.raises(OutOfTime):
            loop.train(recipe, data.synthetic_images(), resume=Resume(folder, 0, 0), **options)
    return loop.train(recipe, data.synthetic_images(), resume=Resume(folder, 0, 0), **options)


@pytest.mark.parametrize("gaf", [None, {"threshold": 0.9}])
def test_recordings_resume_to_the_same_prediction(gaf, tmp_path):
    recipe = replace(TINY, steps=5, lr=1e-4, gaf=gaf, micro_batches=2)

    def record(trace):
        carried = {"method": "carried", "rounding": "stochastic", "formats": ["m5", "e4m3:scaled"]}
        return [{"sample": None}, carried, {"path": tmp_path / trace}]

    resumed = step_by_step(recipe, tmp_path / "state", record=record("a"))
    whole = loop.train(recipe, data.synthetic_images(), record=record("b"))
    for pair in zip(resumed.recordings, whole.recordings, strict=True):
        got, want = map(ulpfreeze.predict, pair)
        for fmt in want:
            assert got[fmt].steps.tolist() == [1, 2, 3, 4, 5]
            assert got[fmt].delivered_progress == want[fmt].delivered_progress
            for curve in ("frozen_share", "never_moved_share", "drift"):
                np.testing.assert_array_equal(getattr(got[fmt], curve), getattr(want[fmt], curve))


def test_a_run_resumes_before_and_after_its_switch_to_low_precision(tmp_path):
    recipe = replace(TINY, steps=5, storage="bf16")
    resumed = step_by_step(recipe, tmp_path, fp32_through=2)
    whole = loop.train(recipe, data.synthetic_images(), fp32_through=2)
    assert torch.equal(weights(resumed), weights(whole))
    assert len(resumed.low_precision.measured().steps) == 3


def test_another_runs_state_is_not_used(tmp_path):
    Resume(tmp_path / "r", 1).save({"losses": [0.0]})
    assert Resume(tmp_path / "r", 1).load()["losses"] == [0.0]
    assert Resume(tmp_path / "r", 2).load() is None


@pytest.mark.slow
def test_gpt2_computes_what_transformers_does():
    from validation.gpt2 import GPT2
    from validation.studies.gpt2 import TINY, LibraryGPT2

    ours, theirs = GPT2(70, **TINY), LibraryGPT2(70, **TINY)
    for p in theirs.parameters():
        p.data.normal_(std=0.3)
    state = theirs.gpt2.transformer.state_dict()
    ours.load_state_dict({k: v.t() if ".c_" in k else v for k, v in state.items()})
    tokens = torch.randint(70, (2, 9))
    torch.testing.assert_close(ours(tokens), theirs(tokens), atol=1e-4, rtol=1e-4)
