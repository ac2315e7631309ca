"""The dashboard, in headless Chromium."""

import json
import re
import shutil

import pytest
from conftest import MOED_LOAD, ODD_NAME, fetch, fetch_json, run_load
from playwright.sync_api import expect, sync_playwright

expect.set_options(timeout=30_000)

NOT_ZERO = re.compile("[1-9]")

# The colour of a canvas at a point given as shares of its width and height.
PIXEL = """(canvas, [x, y]) => [...canvas.getContext("2d")
    .getImageData(x * canvas.width, y * canvas.height, 1, 1).data]"""


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture
def page(browser):
    """A tab that must meet no script error, and call no other origin than its own."""
    page = browser.new_page(viewport={"width": 1360, "height": 1200})
    errors, urls = [], []
    page.on("pageerror", lambda error: errors.append(error))
    page.on("console", lambda line: "Security Policy" in line.text and errors.append(line.text))
    page.on("request", lambda request: urls.append(request.url))
    yield page
    assert errors == []
    assert [url for url in urls if not url.startswith(page.url)] == []
    page.close()


def brightness(page, x):
    return sum(page.locator("#map").evaluate(PIXEL, [x, 0.15])[:3])


def test_follows_a_live_load(page, serve, spawn):
    daemon = serve()
    page.goto(daemon.url)
    expect(page.locator("#map-note")).to_contain_text("No tokens")

    spawn(MOED_LOAD, daemon.url, "--rate=200", "--tokens=8", "--skew=16", "--duration=60")
    for tile in ("#throughput", "#latency", "#batch"):
        expect(page.locator(f"{tile} strong")).to_have_text(NOT_ZERO)
    expect(page.locator("#batch .unit")).to_have_text("requests")
    expect(page.locator("#batch .note")).to_have_text(re.compile(r"[1-9].* tokens"))
    expect(page.locator("#model")).to_contain_text("Look-ahead hits")
    expect(page.locator("#balance")).to_contain_text(re.compile(r"4\.00.Entropy3[34]\."))

    # A hot expert is darker than a cold one on a light page, and brighter on a dark page.
    assert brightness(page, 0.07) < brightness(page, 0.93)
    page.emulate_media(color_scheme="dark")
    page.set_viewport_size({"width": 380, "height": 800})
    page.wait_for_function("() => document.querySelector('#map').width < 380")
    assert brightness(page, 0.18) > brightness(page, 0.93)
    assert page.evaluate("document.documentElement.scrollWidth") == 380


def test_shows_61_layers_of_256_exactly(page, serve, wide_model):
    daemon = serve(*wide_model)
    report, _ = run_load(daemon.url, "--tokens 64 --duration 0.3 --layer 60")
    page.goto(daemon.url)
    page.get_by_text("Since start").click()

    expect(page.locator("#name")).to_have_text(ODD_NAME)
    expect(page.locator("#bold")).to_have_count(0)
    expect(page.locator("#map-note")).to_have_text(f"{8 * report['tokens']:,} assignments")

    box = page.locator("#map").bounding_box()
    page.mouse.click(box["x"] + box["width"] - 4, box["y"] + box["height"] - 23)
    tokens = report["layers"][0]["expert_tokens"][255]
    expect(page.locator("#tooltip")).to_contain_text(f"Layer 60, expert 255\n{tokens:,} tokens")
    expect(page.locator("#layer")).to_have_value("60")
    expect(page.locator("#balance")).to_contain_text(f"Idle{report['layers'][0]['idle_experts']} ")


def test_sends_a_token(page, serve):
    daemon = serve()
    token = [0.1, -2, 0.3, 0.4, 0, 1, 0.5, -0.5]
    body = json.dumps({"tokens": token}).encode()
    route = json.loads(fetch(f"{daemon.url}/v1/layers/0/route", body))
    page.goto(daemon.url)

    page.fill("#token", str([token]))
    page.click("#send")
    rows = [f"Expert {e}{w:.3f}" for e, w in zip(route["experts"], route["weights"], strict=True)]
    expect(page.locator("#route li")).to_have_text(rows)
    assert fetch_json(f"{daemon.url}/v1/stats")["tokens"] == 1

    for text, complaint in (("1 2 3", "3 values"), ("1, <i>two", "<i>two"), ("", "Type a token")):
        page.fill("#token", text)
        page.click("#send")
        expect(page.locator("#probe-note")).to_contain_text(complaint)
    page.click("#randomize")
    expect(page.locator("#route li")).to_have_count(2)


def test_asks_for_the_key(page, serve):
    page.goto(serve(MOED_API_KEY="sésame").url)
    page.fill("#key", "wrong")
    page.keyboard.press("Enter")
    expect(page.locator("#key-error")).to_have_text("That key was refused.")
    expect(page.locator("main")).to_be_hidden()

    page.fill("#key", "sésame")
    page.keyboard.press("Enter")
    expect(page.locator("#name")).to_have_text("demo")
    page.reload()
    expect(page.locator("#status")).to_have_text("Live")


def test_outlives_a_restart(page, serve, wide_model):
    daemon = serve()
    page.goto(daemon.url)
    expect(page.locator("#name")).to_have_text("demo")

    daemon.terminate()
    daemon.wait()
    expect(page.locator("#status")).to_contain_text("No answer")
    serve(*wide_model, port=daemon.url.rpartition(":")[2])
    expect(page.locator("#layer option")).to_have_count(61)
    expect(page.locator("#status")).to_have_text("Live")
