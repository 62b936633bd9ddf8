"""The page in a real Chromium. Skipped where there is none on PATH."""

import dataclasses
import shutil
from contextlib import contextmanager

import numpy as np
import pytest

from tests.report.helpers import HOSTILE, KINDS, built, hostile, replayed, shares_of
from ulpfreeze.errors import printable
from ulpfreeze.report import verdict, words

pytestmark = pytest.mark.slow

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser"))), None)
if CHROMIUM is None:
    pytest.skip("no chromium on PATH", allow_module_level=True)
playwright = pytest.importorskip("playwright.sync_api")

DISABLED_FEATURES = "gpu quic background-networking component-update sync"


@pytest.fixture(scope="module")
def browser():
    flags = ["--no-first-run", *(f"--disable-{feature}" for feature in DISABLED_FEATURES.split())]
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=CHROMIUM, args=flags)


@pytest.fixture
def opened(browser, tmp_path):
    """Open a report, and afterwards assert that it fetched nothing and logged nothing."""

    @contextmanager
    def open_report(prediction, width=1100, quiet=True, **options):
        path, requests, problems = tmp_path / "report.html", [], []
        prediction.report(path)
        with browser.new_context(viewport={"width": width, "height": 800}, **options) as context:
            page = context.new_page()
            page.on("request", lambda request: requests.append(request.url))
            page.on("console", lambda message: problems.append(message.text))
            page.on("pageerror", lambda error: problems.append(str(error)))
            page.goto(path.as_uri())
            if options.get("java_script_enabled", True):
                page.wait_for_selector("#tensors td")
            yield page
        if quiet:
            assert (requests, problems) == ([path.as_uri()], [])

    return open_report


def column(page, title):
    index = page.locator("#tensors th").all_text_contents().index(title) + 1
    return page.locator(f"#tensors td:nth-child({index})").all_text_contents()


def steps_shown(page):
    return [cell.split()[0] for cell in column(page, "freezes at step")]


def test_the_keyboard_sorts_by_value_with_missing_values_last(opened):
    prediction = replayed([f"layer.{i}" for i in range(12)], ["m10"])
    steps = [tensor.freeze_step for tensor in prediction["m10"].tensors.values()]
    known = sorted(filter(None, steps))
    never = ["-"] * (12 - len(known))
    assert never
    with opened(prediction) as page:
        worst_first = column(page, "tensor")
        page.get_by_role("button", name="freezes at step").focus()
        for order, expected in (("ascending", known), ("descending", known[::-1])):
            page.keyboard.press("Enter")
            assert steps_shown(page) == [*map(str, expected), *never]
            assert page.locator(f"th[aria-sort={order}]").text_content() == "freezes at step"
        page.keyboard.press("Enter")
        assert column(page, "tensor") == worst_first
        page.locator("#tensors").get_by_role("button", name="weights").click()
        assert column(page, "weights") == [str(16 * n) for n in range(1, 13)]
        page.locator("#tensors").get_by_role("button", name="tensor").click()
        assert column(page, "tensor") == [f"layer.{i}" for i in range(12)]


def test_hostile_names_are_escaped_on_a_phone_in_dark_mode(opened):
    with opened(hostile(), width=360, color_scheme="dark") as page:
        names = [printable(name) for name in HOSTILE]
        assert sorted(column(page, "tensor")) == sorted(names)
        page.locator("#heat").press("ArrowDown")
        assert page.locator("#heat-readout").text_content().startswith(f"{HOSTILE[0]}, step 1: ")
        page.locator(".filter").first.fill("<img")
        assert column(page, "tensor") == [HOSTILE[1]]
        assert page.evaluate("[window.broken, document.images.length]") == [None, 0]
        assert page.evaluate("document.documentElement.scrollWidth") <= 360
        assert page.evaluate("getComputedStyle(document.body).backgroundColor") == "rgb(20, 23, 27)"


def test_the_policy_refuses_other_scripts_and_files(opened, tmp_path):
    (tmp_path / "beside.js").write_text("window.broken = 1")
    attempt = """([key, value]) => new Promise((done) => {
        document.addEventListener("securitypolicyviolation", (e) => done(e.effectiveDirective));
        setTimeout(done, 10000);
        if (key === "fetch") fetch(value).catch(() => {});
        else document.body.append(Object.assign(document.createElement("script"), {[key]: value}));
    })"""
    with opened(replayed(), quiet=False) as page:
        assert page.evaluate(attempt, ["text", "window.broken = 1"]) == "script-src-elem"
        assert page.evaluate(attempt, ["src", "beside.js"]) == "script-src-elem"
        assert page.evaluate(attempt, ["fetch", "beside.js"]) == "connect-src"
        assert page.evaluate("window.broken") is None


def test_choosing_a_format_updates_every_section(opened):
    prediction = replayed()
    with opened(prediction) as page:
        for name in ("fp16", "bf16"):
            result = prediction[name]
            page.locator("#legend").get_by_role("button", name=name, exact=True).click()
            assert page.locator("#format").input_value() == name
            assert f"freezes at step {result.freeze_step}" in page.locator("#curves").text_content()
            assert page.locator("#fixes h2:visible").all_text_contents() == [f"Fixes for {name}"]
            shown = dict(zip(column(page, "tensor"), steps_shown(page), strict=True))
            assert shown == {n: str(t.freeze_step or "-") for n, t in result.tensors.items()}
            page.locator("#curves").press("Shift+ArrowRight")
            expected = f"Step 20: {name} {words.percent(result.frozen_share[19])}"
            assert page.locator("#curves-readout").text_content().startswith(expected)
        assert page.locator("#mantissas circle").count() == 23


def test_a_one_step_spike_is_visible_with_100_000_steps_1000_tensors_and_23_formats(opened):
    prediction = built(100_000, 1000, 23)
    result = prediction["m7"]
    quiet = shares_of(result.steps, np.zeros(100_000))
    spiked = dataclasses.replace(quiet, frozen_share=(result.steps == 70_001) * 1.0)
    names = list(result.tensors)
    result.tensors = {name: spiked if i == 600 else quiet for i, name in enumerate(names)}
    result.frozen_share = spiked.frozen_share
    reds = """(canvas) => {
        const { width, height } = canvas, { data } = canvas.getContext("2d").getImageData(0, 0, width, height);
        const places = [...Array(width * height).keys()].filter((i) => data[4 * i] > data[4 * i + 2]);
        return places.map((i) => [(i % width) / width, Math.floor(i / width) / height]);
    }"""  # noqa: E501
    with opened(prediction) as page:
        assert page.locator("#curves .series").count() == 23
        assert page.locator("#curves .chosen").evaluate("line => line.getBBox().height") > 250
        red = np.array(page.locator("#heat canvas").evaluate(reds))
        assert len(red)
        assert np.abs(red - [0.7, 0.6]).max() < 0.015
        box = page.locator("#heat canvas").bounding_box()
        x, y = red.mean(axis=0) * [box["width"], box["height"]]
        page.locator("#heat svg").hover(
            position={"x": x + box["x"] - page.locator("#heat").bounding_box()["x"], "y": y + 22.5}
        )
        readout = page.locator("#heat-readout").text_content()
        assert readout.startswith(names[600])
        assert readout.endswith("up to 100%")
        page.locator("#more").click()
        assert len(column(page, "tensor")) == 1000


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_result_opens(opened, tmp_path, kind):
    prediction = KINDS[kind](tmp_path)
    name, result = next(iter(prediction.items()))
    with opened(prediction) as page:
        assert verdict.headline(prediction, name) in page.locator("#verdicts").inner_text()
        assert set(column(page, "tensor")) == set(result.tensors)
        for chart in page.locator("#curves:visible, #heat:visible").all():
            chart.press("End")
        assert not any(bad in page.locator("main").inner_html() for bad in ("NaN", "undefined"))
    assert len(prediction.to_frame()) == len(prediction) * len(result.tensors)
    assert set(prediction.to_frame(per_step=True).tensor) == set(result.tensors)
    assert verdict.headline(prediction, name) in prediction._repr_html_()


def test_without_scripts_the_verdict_and_the_fixes_remain(opened):
    prediction = replayed()
    with opened(prediction, java_script_enabled=False) as page:
        text = page.locator("main").inner_text()
    for expected in (verdict.headline(prediction, "bf16"), "Fixes for fp16", "need JavaScript"):
        assert expected in text
