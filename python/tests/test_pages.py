"""Each kind of page works in headless Chromium, offline and with no console error."""

import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pytest
from playwright.sync_api import sync_playwright

import dryfit
from conftest import FIXTURES, LOAD, MARKUP, PARALLEL, SEARCH, graph_with_markup

QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
INKED = """canvas => {
    const pen = new OffscreenCanvas(canvas.width, canvas.height).getContext("2d");
    pen.drawImage(canvas, 0, 0);
    return pen.getImageData(0, 0, canvas.width, canvas.height).data.some(Boolean);
}"""
NEXT_FRAMES = "new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))"
Show = Callable[[str], Any]


@pytest.fixture(scope="module")
def browser() -> Iterator[Any]:
    program = os.environ.get("CHROMIUM") or shutil.which("chromium") or shutil.which("chromium-browser")
    assert program, "install Chromium, or name it in CHROMIUM"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=QUIET)


@pytest.fixture
def show(browser: Any, tmp_path: Path) -> Iterator[Show]:
    """Opens a page. The test fails if that logs anything or asks for another file."""
    path, faults, page = tmp_path / "page.html", list[str](), browser.new_page()
    page.set_default_timeout(120_000)
    page.on("console", lambda message: faults.append(message.text))
    page.on("pageerror", lambda error: faults.append(str(error)))
    page.on("request", lambda request: None if request.url == path.as_uri() else faults.append(request.url))

    def open_page(html: str) -> Any:
        path.write_text(html, encoding="utf-8")
        page.goto(path.as_uri())
        page.evaluate(NEXT_FRAMES)
        return page

    yield open_page
    page.close()
    assert faults == []


def section(page: Any, title: str) -> Any:
    return page.locator(f"section:has(h2:text-is('{title}'))")


PAGES: dict[str, tuple[Callable[[], dryfit.Result], int]] = {
    "pass": (lambda: dryfit.run(FIXTURES / "resnet50.onnx", cluster="t4", runtime="caffe2"), 4),
    "training": (lambda: dryfit.run("llama-3-8b", **PARALLEL), 4),
    "rejected": (lambda: dryfit.run("llama-3-8b", cluster="t4", output=4), 4),
    "no kernel": (lambda: dryfit.run(FIXTURES / "diamond.pbtxt", cluster="t4", fetch="x"), 0),
    "too long to unroll": (lambda: dryfit.run("llama-3-8b", **{**PARALLEL, "global_batch": 1 << 20}), 0),
    "sweep": (lambda: dryfit.sweep("llama-3-8b", output=2, vary={"cluster": ["t4", "2xl4"], "tp": [1, 2]}), 1),
    "sweep with no price": (lambda: dryfit.sweep(FIXTURES / "mlp.pb", vary={"precision": ["fp32", "fp16"]}), 1),
    "plan": (lambda: dryfit.plan("llama-3-8b", cluster=["4xh100-sxm", "4xa100-sxm-80gb"], **SEARCH), 1),
    "no plan": (lambda: dryfit.plan("llama-3-8b", cluster="t4", **SEARCH), 0),
    "serving": (lambda: dryfit.serving("llama-3-8b", cluster="l40s", first_token_limit="1s", **LOAD), 3),
    "serving without room": (lambda: dryfit.serving("llama-3-8b", cluster="t4", **LOAD), 0),
    "cheapest serving": (lambda: dryfit.serving("llama-3-8b", cheapest=True, cluster=["l4", "l40s"], **LOAD), 4),
}


@pytest.mark.parametrize("kind", PAGES)
def test_a_page_draws_in_both_themes(show: Show, kind: str) -> None:
    make, least_charts = PAGES[kind]
    page, backgrounds = show(make().to_html()), set()
    assert page.locator("[data-widget] > script").count() == 0, "every widget has replaced its data"
    for _ in range(2):
        canvases = page.locator("canvas:visible").all()
        assert sum(canvas.evaluate(INKED) for canvas in canvases) >= least_charts
        for canvas in canvases:
            canvas.hover()
        backgrounds.add(page.evaluate("getComputedStyle(document.body).backgroundColor"))
        page.click("#theme")
        page.evaluate(NEXT_FRAMES)
    assert len(backgrounds) == 2
    page.set_viewport_size({"width": 420, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") <= 420


def test_the_timeline_zooms_and_names_what_is_under_the_pointer(show: Show) -> None:
    page = show(dryfit.run("llama-3-8b", **PARALLEL).to_html())
    canvas = section(page, "Timeline").locator("canvas").first
    first_pass = {"x": 140, "y": 34}
    canvas.hover(position=first_pass)
    assert "forward 0" in page.inner_text("#tip")
    whole = page.evaluate("view.length")
    canvas.dblclick(position=first_pass)
    assert page.evaluate("view.length") == pytest.approx(whole / 4)
    page.click("text=Whole step")
    assert page.evaluate("view.length") == whole


def test_the_op_table_sorts_and_filters(show: Show) -> None:
    report = dryfit.run(FIXTURES / "resnet50.onnx", cluster="t4")
    ops = section(show(report.to_html()), "Ops")
    names = ops.locator("tbody td:first-child")
    assert names.all_inner_texts() == [op.name for op in report.ops]
    ops.get_by_role("button", name="Runs").click()
    assert names.first.inner_text() == max(report.ops, key=lambda op: op.runs).name
    ops.get_by_role("button", name="Time", exact=True).click()
    ops.get_by_role("button", name="Costliest").click()
    assert names.first.inner_text() == report.costliest[0].name
    ops.get_by_role("button", name="By node").click()
    ops.get_by_role("searchbox").fill("gemm")
    assert names.all_inner_texts() == ["/fc/Gemm"]


def test_a_name_stays_text_in_a_notebooks_frame(show: Show, tmp_path: Path) -> None:
    frame = show(dryfit.run(graph_with_markup(tmp_path), cluster="t4")._repr_html_()).frame_locator("iframe")
    frame.get_by_role("button", name="By node").click()
    assert MARKUP in frame.locator("td").all_inner_texts()
    assert frame.locator("img").count() == 0


def test_scripts_write_numbers_as_the_terminal_does(show: Show) -> None:
    report = dryfit.run(FIXTURES / "resnet50.onnx", cluster="t4", batch=3)
    page, text = show(report.to_html()), " ".join(str(report).split())
    section(page, "Ops").get_by_role("button", name="Costliest").click()
    cells = section(page, "Ops").locator("tbody tr:nth-child(-n+5)").locator("td.seconds, td.share").all_inner_texts()
    cells += page.locator("td.bytes").all_inner_texts()
    assert len(cells) > 10 and [cell for cell in cells if f" {cell} " not in text] == []
    written = {
        "formats.bytes(34 * 2 ** 30)": "34.0 GiB",
        "formats.bytes(1152)": "1.12 KiB",
        "formats.bytes(512)": "512 B",
        "formats.percent(0.53)": "53.0%",
        "formats.seconds(0.0009999)": "1.00 ms",
        "formats.seconds(900)": "15.0 min",
        "formats.seconds(9000)": "2.50 h",
        "formats.seconds(259200)": "3.00 days",
        "['20.0 GiB', '1.50 s', '100 ms', '$2.50', '$0.0100'].map(tickText).join()": "20 GiB,1.5 s,100 ms,$2.50,$0.01",
    }
    assert {call: page.evaluate(call) for call in written} == written


def test_a_long_pipeline_starts_with_every_stage_in_sight(show: Show) -> None:
    report = dryfit.run("llama-3-8b", train=True, cluster="16xh100-sxm", seq=512, global_batch=4, pp=16)
    timeline = section(show(report.to_html()), "Timeline")
    scrolls = "rows => rows.scrollHeight > rows.clientHeight"
    assert not timeline.locator(".rows").evaluate(scrolls)
    assert timeline.locator(".legend span").all_inner_texts() == ["forward (F)", "backward (B)", "optimizer"]
    timeline.get_by_role("button", name="Only passes").click()
    assert timeline.locator(".rows").evaluate(scrolls)
    assert "product" in timeline.locator(".legend span").all_inner_texts()


def test_a_label_takes_the_side_that_no_curve_crosses(show: Show) -> None:
    page = show(dryfit.run(FIXTURES / "diamond.pbtxt", cluster="t4").to_html())
    place = "curves => placeLabel([100, 100], 40, { frame: [0, 0, 200, 200], taken: [], dots: [], curves })"
    assert page.evaluate(place, []) == [110, 104, 150, 118]
    assert page.evaluate(place, [[[100, 100], [200, 130]]]) == [110, 82, 150, 96]


def test_the_cheapest_plans_are_coloured_by_device(show: Show) -> None:
    found = dryfit.serving("llama-3-8b", cheapest=True, cluster=["l4", "l40s"], **LOAD)
    assert len({plan.report.scenario["cluster"] for plan in found.plans}) > 2
    names = section(show(found.to_html()), "Cost against time").locator(".legend span").all_inner_texts()
    assert sorted(names) == ["l4", "l40s"]
