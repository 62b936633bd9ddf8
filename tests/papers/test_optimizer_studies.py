import json
import shutil
from dataclasses import replace
from itertools import islice

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from papers import studies as sections
from papers.__main__ import HERE
from papers.stored import Stored
from validation import data, loop, resnet, studies
from validation.context import Context
from validation.recipes import SMALL_GPT, Recipe
from validation.studies import cdrge_bptt, gaf_freeze, gaf_grid, gaf_language
from validation.studies._gaf import MLP

pytestmark = pytest.mark.slow

RESULTS = HERE / "results/cpu"
TINY_GPT = {"width": 8, "layers": 1, "heads": 2, "context": 8}


def shrunk(value):
    """A study's `full` settings, with the same models and branches at a size for a test."""
    if isinstance(value, Recipe):
        options = TINY_GPT if value.model == "gpt" else {**value.model_options, "width": 2}
        sizes = {"batch": 4, "context": min(value.context, 2), "eval_size": 4, "eval_every": 1}
        steps = 4 if value.steps == 1000 and value.model == "resnet18" else 1  # 3 are not timed
        return replace(value.shortened(steps), model_options=options, **sizes)
    if isinstance(value, dict):
        return {key: shrunk(item) for key, item in value.items()}
    if isinstance(value, tuple):
        return tuple(map(shrunk, value))
    if isinstance(value, list):  # micro-batch sizes and counts, or lengths
        return [min(value[0], 50)] if isinstance(value[0], int) else value
    return 1 if isinstance(value, int) else value


class Shrunk(Context):
    def pick(self, **sizes):
        return shrunk(super().pick(**sizes))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    (folder / "cifar-100-binary").mkdir()
    for name, count in (("train.bin", 200), ("test.bin", 4)):
        records = np.random.default_rng(count).integers(256, size=(count, 3074), dtype=np.uint8)
        records[:, 1] = np.arange(count) % 4
        (folder / "cifar-100-binary" / name).write_bytes(records.tobytes())
    (folder / "tinyshakespeare.txt").write_text("to be, or not to be. " * 50)
    return folder


@pytest.mark.parametrize("name", [n for n in studies.names() if n.startswith(("gaf_", "cdrge_"))])
def test_the_full_scale_runs_when_shrunk(name, folder, tmp_path, monkeypatch):
    if name == "gaf_equivalence":
        pytest.importorskip("gradient_agreement_filtering")
    loaded = Context.cifar100  # four classes: 200 images cannot match a hundred
    monkeypatch.setattr(Shrunk, "cifar100", lambda self: replace(loaded(self), classes=4))
    out = tmp_path / "full" / name
    jobs = studies.load(name).run(Shrunk(name, "full", "cpu", folder, out)) or []
    while jobs:
        jobs += jobs.pop(0)() or []
    runs = [record for record in Stored(out).records.values() if record.get("data")]
    assert runs
    if name in ("gaf_grid", "gaf_label_noise", "gaf_equivalence", "gaf_overhead"):
        assert {record["data"]["name"] for record in runs} == {"CIFAR-100, fine labels"}
    if name in sections.modules():
        assert sections.modules()[name].section(Stored(out)).blocks


def test_the_resnet_has_the_size_of_torchvisions():
    assert sum(p.numel() for p in resnet.resnet18(1000).parameters()) == 11_689_512


def test_augmentation_crops_and_mirrors_only_in_training():
    torch.manual_seed(0)
    images, augment = torch.randn(30, 3, 12, 12), resnet.ShiftAndFlip()
    seen = set()
    for padded, result in zip(F.pad(images, [4] * 4), augment(images), strict=True):
        crops = {(y, x): padded[:, y : y + 12, x : x + 12] for y in range(9) for x in range(9)}
        (match,) = (
            (place, flip)
            for place, crop in crops.items()
            for flip in (False, True)
            if torch.equal(crop.flip(2) if flip else crop, result)
        )
        seen.add(match)
    assert len(seen) > 20 and {flip for _, flip in seen} == {False, True}
    assert augment.eval()(images) is images


def test_the_plateau_schedule_cuts_the_learning_rate_as_torch_does(monkeypatch):
    monkeypatch.setattr(loop, "PATIENCE", 1)
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=5.0)
    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=1, eps=0)

    def check(step, run):
        assert run.optimizer.param_groups[0]["lr"] == pytest.approx(optimizer.param_groups[0]["lr"])
        if step:
            scheduler.step(run.evaluations[-1]["val_loss"])

    recipe = replace(MLP.shortened(12), lr=5.0, schedule="plateau", eval_every=1)
    loop.train(recipe, data.synthetic_images(), after_step=check)
    assert optimizer.param_groups[0]["lr"] < 0.1


def test_a_variants_threshold_accepts_as_many_pairs_as_the_cosine():
    recipe = replace(gaf_grid.RECIPE.shortened(40), model_options={"hidden": [8]}, batch=20)
    recipe, images = replace(recipe, eval_every=0), data.synthetic_images().with_label_noise(0.8, 0)
    found = gaf_grid.thresholds(recipe, images, "cpu")
    signs = loop.train(replace(recipe, gaf={"metric": "sign", "threshold": 2}), images).gaf.history
    assert 0.1 < found["accepted"] < 0.9
    accepted = np.mean(np.array(signs) <= found["thresholds"]["sign"])
    assert accepted == pytest.approx(found["accepted"], abs=1 / 40)


def test_two_micro_batches_are_the_small_gpts_batch():
    text, half = data.help_topics(), gaf_freeze.RECIPE
    halves = torch.cat([x for x, _ in islice(text.batches(half.batch, 4, 0), 20)])
    assert torch.equal(halves, torch.cat([x for x, _ in islice(text.batches(16, 4, 0), 10)]))
    assert replace(half, batch=16, micro_batches=1, storage=None) == SMALL_GPT


def test_gafs_frozen_share_counts_only_matrices_and_steps_taken():
    recipe = replace(gaf_freeze.RECIPE.shortened(12), model_options=TINY_GPT, context=8)
    recipe, weights = replace(recipe, gaf={"threshold": 0.8}, batch=2), []

    def note(_, run):
        matrices = [p.detach().flatten() for p in run.model.parameters() if p.ndim > 1]
        weights.append(torch.cat(matrices).bfloat16())

    found = gaf_freeze._measured(loop.train(recipe, data.help_topics(), after_step=note))
    equal = (torch.stack(weights).diff(dim=0) == 0).double().mean(1).numpy()
    took = found["took"].astype(bool)
    assert 0 < took.sum() < 12 and (equal[~took] == 1).all()
    assert found["measured"]["frozen_share"] == pytest.approx(equal[took], abs=1e-4)


@pytest.mark.parametrize("pairing", gaf_language.PAIRINGS)
def test_a_pair_has_one_task_or_both(pairing):
    tokens = torch.arange(100)
    text = gaf_language.BothWays(tokens, tokens, 100, {}, gaf_language.PAIRINGS[pairing])
    ways = [(y - x).unique().item() for x, y in islice(text.batches(3, 5, 0), 4)]
    assert sum(ways) == 0
    assert (ways[0] == ways[1]) == (ways[2] == ways[3]) == (pairing == "same")


def test_no_string_to_reverse_is_both_trained_on_and_held_out():
    task = cdrge_bptt.reverse(0, 4)
    train, held = ({tuple(row) for row in x.tolist()} for x, _ in (task.train, task.held_out))
    assert held and not train & held
    inputs, targets = task.held_out
    assert torch.equal(targets[:, 4:], inputs[:, :4].flip(1))


def test_peak_bytes_counts_what_is_held_at_once():
    def call():
        for _ in range(5):
            torch.empty(1000), torch.empty(500)

    assert cdrge_bptt.peak_bytes(call, "cpu") == 6000


@pytest.mark.parametrize("study", ["gaf_freeze", "cdrge_freeze"])
def test_each_reference_run_was_stored_before_its_bf16_run(study):
    stored = Stored(RESULTS / study)
    assert stored.names("*-bf16")
    for name in stored.names("*-bf16"):
        reference = stored.record(name.replace("bf16", "fp32"))
        assert reference["started"] < stored.record(name)["started"]


def test_the_verdict_on_cdrge_follows_the_results(tmp_path):
    def verdicts():
        found = sections.modules()["cdrge_bptt"].section(Stored(folder)).findings
        return [f.verdict for f in found if f.claim == "cdrge-overfit"]

    folder = shutil.copytree(RESULTS / "cdrge_bptt", tmp_path / "cpu/cdrge_bptt")
    for losses, verdict in (([3.0, 0.01], "**held**"), ([3.0, 3.0], "**did not hold**")):
        for path in folder.glob("overfit-cdrge-seed*"):
            record = json.loads(path.read_text())
            record["result"]["loss"] = losses
            path.write_text(json.dumps(record))
        assert verdicts() == [verdict] * 2
