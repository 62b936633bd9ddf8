import json
import re
import shutil

import matplotlib
import pytest

from papers import page
from papers.__main__ import HERE, main
from papers.claims import CLAIMS
from papers.section import Finding, spread
from papers.studies._pairs import Pair

pytestmark = pytest.mark.slow


@pytest.fixture
def results(tmp_path):
    shutil.copytree(HERE / "results/cpu/small_gpt", tmp_path / "results/cpu/small_gpt")
    return tmp_path / "results"


def row(text, claim):
    return next(line for line in text.splitlines() if line.startswith(f"| {CLAIMS[claim].text}"))


def test_the_committed_page_is_what_the_results_give():
    files = page.files(HERE / "results")
    text = files.pop("README.md")
    assert text == (HERE / "README.md").read_text("utf-8"), "run `python -m papers`"
    assert set(files) == {p.relative_to(HERE).as_posix() for p in HERE.glob("figures/*/*")}
    for key, claim in CLAIMS.items():
        assert ("[2nd]" in row(text, key).split(" | ")[0]) == claim.second_hand
    for target in re.findall(r"\]\((?!https:)([^)#]+)", text):
        assert (HERE / target).exists()


def test_drawing_is_the_same_whatever_the_users_style(results):
    first = page.files(results)
    with matplotlib.rc_context({"font.size": 20}):
        assert page.files(results) == first


@pytest.mark.parametrize(("error", "verdict"), [(4, "**held**"), (5, "**did not hold**")])
def test_a_verdict_follows_the_results(results, error, verdict):
    for path in results.glob("cpu/small_gpt/measured-*-bf16.json"):
        record = json.loads(path.read_text())
        reference = path.with_name(f"predicted-seed={record['config']['seed']}.json")
        predicted = json.loads(reference.read_text())["result"]["predicted"]["projected"]["bf16"]
        record["result"]["measured"]["freeze_step"] = predicted["freeze_step"] + error
        path.write_text(json.dumps(record))
    text = page.files(results)["README.md"]
    assert f"error in steps: {error} in" in row(text, "gpt-four-steps")
    assert row(text, "gpt-four-steps").endswith(f"| {verdict} |")
    assert row(text, "cnn").endswith("| not tested |")


def test_full_is_said_to_have_run_only_if_it_has(results):
    assert "has not been run" in page.files(results)["README.md"]
    shutil.copytree(results / "cpu", results / "full")
    files = page.files(results)
    assert "has been run for small_gpt," in files["README.md"]
    assert "figures/full/small_gpt.png" in files


def test_an_unfinished_study_gives_no_verdict(results):
    (results / "cpu/small_gpt/predicted-seed=1.json").unlink()
    text = page.files(results)["README.md"]
    assert "Not finished: it has no run `predicted-seed=1`" in text
    assert row(text, "gpt-four-steps").endswith("| not tested |")


@pytest.mark.parametrize("content", ["{", '{"schema": 2}'])
def test_bad_results_write_nothing(results, tmp_path, capsys, content):
    path = results / "cpu/small_gpt/predicted-seed=1.json"
    path.write_text(content)
    assert main(["--results", str(results), "--out", str(tmp_path / "out")]) == 2
    assert "predicted-seed=1" in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    "study", ["regression", "tanh_networks", "cnn", "small_gpt", "paper_gpt", "decoder", "gpt2"]
)
def test_each_prediction_was_stored_before_its_real_runs(study):
    paths = (HERE / "results/cpu" / study).glob("*.json")
    started = {(r := json.loads(path.read_text()))["run"]: r["started"] for path in paths}
    real = [name for name in started if name.startswith("measured")]
    assert real
    for name in real:
        predicted = name.replace("measured", "predicted")
        (reference,) = (other for other in started if f"{predicted}-".startswith(f"{other}-"))
        assert started[reference] < started[name]


@pytest.mark.parametrize(
    ("predicted", "real", "close"),
    [(510, 500, True), (489, 500, False), (None, None, True), (None, 999, False), (9, None, False)],
)
def test_close_means_within_a_hundredth_of_the_run(predicted, real, close):
    assert Pair("bf16", {"freeze_step": predicted}, {"freeze_step": real}, 1000).close == close


@pytest.mark.parametrize(
    ("interval", "real", "covered"),
    [
        ([490, 500], 500, True),
        ([490, 499], 500, False),
        ([900, 1000], None, True),
        ([900, 999], None, False),
        (None, None, True),
        (None, 500, False),
    ],
)
def test_an_interval_that_ends_with_the_run_includes_never(interval, real, covered):
    pair = Pair("bf16", {"freeze_interval": interval}, {"freeze_step": real}, 1000)
    assert pair.covered == covered


def test_mixed_and_missing_results_are_not_hidden():
    assert spread([1000, None, 3000, 1500]) == "1,500 (1,000 to 3,000); none in 1"
    assert Finding("cnn", "", "", "", [True, False, True]).verdict == "**partly** (2 of 3)"
    assert Finding("cnn", "", "", "", []).verdict == "cannot tell"
