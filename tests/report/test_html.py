"""The HTML reports, opened in a real browser."""

import os
import shutil

import pytest
from explain.made import WHOLE
from report import recorded

from oomcast import explain

HOSTILE = '</script></template><img src=x onerror="document.title=`owned`">{{7*7}}'


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if chromium is None:
        pytest.skip("chromium is not on PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        root = hasattr(os, "geteuid") and os.geteuid() == 0
        yield playwright.chromium.launch(executable_path=chromium, chromium_sandbox=not root)


@pytest.fixture
def visit(browser):
    """Opens a page, and fails the test if it raised an error or asked for any other file."""
    page, trouble = browser.new_page(offline=True), []
    page.on("pageerror", trouble.append)
    page.on("console", lambda message: trouble.append(message.text))
    page.on("request", lambda asked: asked.is_navigation_request() or trouble.append(asked.url))

    def open_page(path):
        page.goto(path.as_uri())
        return page

    yield open_page
    page.close()
    assert trouble == []


@pytest.fixture
def report(oomcast, tmp_path):
    def make(*options, **job):
        capture, page = recorded.write(tmp_path / "job.jsonl", **job), tmp_path / "report.html"
        done = oomcast("report", capture, "--html", page, *options)
        assert done.returncode == 0, done.stderr
        return page

    return make


def hover_over_the_failure(page):
    page.locator("circle.failure").hover(force=True)
    return page.locator("[data-name=steps] .tip").inner_text()


def test_a_forecast_has_its_verdict_charts_and_fixes(visit, report):
    page = visit(report())

    assert page.inner_text("h1").startswith("OUT OF MEMORY at step 140 of 200")
    assert "limit, 23.0 GiB" in page.inner_text("[data-name=steps]")
    assert page.locator("[data-name=timeline] path.area").count() == 3
    assert page.locator("[data-name=lengths] path.over").count() == 1
    assert page.locator("[data-name=cards] .stack > b").all_inner_texts() == ["GPU 0", "GPU 1"]
    assert page.inner_text("[data-name=fixes] pre") == "--liger train.py"


def test_hovering_over_the_failing_step_shows_its_rows(visit, report):
    tip = hover_over_the_failure(visit(report()))

    assert tip.startswith("Step 140: out of memory")
    assert "980, 981" in tip


def test_the_arrow_keys_walk_the_steps(visit, report):
    page = visit(report())

    page.locator("[data-name=steps] svg").press("ArrowRight")

    assert page.inner_text("[data-name=steps] .tip").startswith("Step 141")


def test_a_very_long_run_makes_a_small_page_that_keeps_its_failing_step(visit, report):
    path = report(steps=100_000, failing=61_803)

    assert path.stat().st_size < 200_000
    assert hover_over_the_failure(visit(path)).startswith("Step 61,803: out of memory")


@pytest.mark.parametrize("mode", ["plan", "run"])
def test_the_persons_text_stays_text(visit, report, mode):
    page = visit(report(word=HOSTILE, mode=mode))

    assert HOSTILE in hover_over_the_failure(page)
    assert HOSTILE in page.inner_text("[data-name=tensors]")
    assert (page.locator("img").count(), page.locator("script").count()) == (0, 1)


def test_a_real_runs_unfinished_step_is_marked(visit, report):
    page = visit(report(mode="run", steps=139))

    assert hover_over_the_failure(page).startswith("Step 140: out of memory")


def test_in_chinese_and_on_a_phone(visit, report):
    page = visit(report("--lang", "zh"))
    page.set_viewport_size({"width": 380, "height": 700})

    assert all(max(heading) >= "\u4e00" for heading in page.locator("h1, h2").all_inner_texts())
    assert page.evaluate("document.documentElement.scrollWidth") <= 380


def test_an_explanation(visit, oomcast, tmp_path):
    log = WHOLE.replace("--bf16", f"--bf16 --note '{HOSTILE.partition(' ')[0]}'")

    oomcast("explain", "--html", tmp_path / "why.html", input=log)
    page = visit(tmp_path / "why.html")

    assert "The logits" in page.inner_text("[data-name=why]")
    assert page.inner_text("[data-name=why] code") == "loss_utils.py in ForCausalLMLoss"
    assert "</script></template><img" in page.inner_text("[data-name=next] pre")
    assert page.locator("[data-name=memory] .track span").count() == 4


def test_a_notebook_shows_the_page_in_a_frame(browser):
    page = browser.new_page()

    page.set_content(explain(log=WHOLE)._repr_html_())

    assert page.frame_locator("iframe").locator("h1").inner_text().startswith("OUT OF MEMORY")
