"""The page and the notebook's display, as far as they can be checked without a browser."""

from html.parser import HTMLParser

import numpy as np
import pytest

from tests.report.helpers import HOSTILE, built, hostile, replayed, shares_of
from ulpfreeze import Prediction
from ulpfreeze.report import page_data, verdict, words
from ulpfreeze.report.page import as_page


class Parsed(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)

    def handle_data(self, data):
        self.text += data


@pytest.mark.parametrize(("show", "scripts"), [(as_page, 2), (Prediction._repr_html_, 0)])
def test_users_text_is_escaped_and_creates_no_element(show, scripts):
    prediction = hostile()
    parsed = Parsed(show(prediction))
    assert "img" not in parsed.tags
    assert parsed.tags.count("script") == scripts
    for sentence in (
        verdict.headline(prediction, "fp16"),
        words.no_master_assumption(prediction),
        *HOSTILE[:11],
    ):
        assert sentence in parsed.text
    assert not {"\x1b", "\u202e", "\ud800"} & set(parsed.text)


def test_a_notebook_display_stays_small():
    for prediction in (built(20_000, 1000, 3), built(100, 10, 23)):
        html = prediction._repr_html_()
        assert len(html) < 40_000
        assert all(verdict.headline(prediction, name) in html for name in prediction)


def test_downsampling_keeps_every_spike_and_adds_no_point():
    rng = np.random.default_rng(0)
    steps = np.cumsum(rng.integers(1, 4, 100_000))
    values = rng.uniform(0.4, 0.6, len(steps))
    spikes = np.arange(500, 100_000, 1000) + rng.integers(0, 100, 100)
    values[spikes], values[spikes[:9] + 1] = np.resize([0.0, 1.0], 100), np.nan
    x, y = page_data.downsample(steps, values, 1200)
    assert len(x) <= 1200
    assert {steps[0], *steps[spikes], steps[-1]} <= set(x)
    assert (values[steps.searchsorted(x)] == y).all()


def test_a_cell_is_0_or_100_only_for_a_share_of_exactly_0_or_1():
    shares = np.array([0, 1e-4, 0.9999, 1, np.nan, np.nan, 0.3, 0.1])
    assert page_data.highest_percent(shares, np.arange(6)).tolist() == [
        0,
        1,
        99,
        100,
        page_data.IDLE_CELL,
        30,
    ]


def test_data_that_does_not_compress_still_gives_a_file_of_a_few_megabytes():
    prediction, rng = built(400, 1000, 23), np.random.default_rng(0)
    for result in prediction.values():
        levels = rng.uniform(size=(1000, 80)).repeat(5, axis=1)
        result.tensors = {
            name: shares_of(result.steps, share)
            for name, share in zip(result.tensors, levels, strict=True)
        }
    assert len(as_page(prediction).encode()) < 4e6


def test_a_saved_result_gives_the_same_page(tmp_path):
    prediction = replayed()
    prediction.save(tmp_path / "saved.json")
    assert as_page(Prediction.load(tmp_path / "saved.json")) == as_page(prediction)
