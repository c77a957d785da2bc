"""A real browser, which reports every console error and every request that leaves the page."""

import os
import shutil

import pytest
from playwright.sync_api import sync_playwright

BROWSERS = ("chromium", "google-chrome", "chromium-browser")


@pytest.fixture(scope="module")
def browser():
    path = next(filter(None, map(shutil.which, BROWSERS)), None)
    if path is None:
        stop = pytest.fail if os.environ.get("TIGHTMAX_REQUIRE_BROWSER") else pytest.skip
        stop("no browser was found; to run this test: apt-get install chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


@pytest.fixture
def visit(browser):
    """Opens an address. The test fails if the page logs an error or asks for anything elsewhere."""
    page, faults = browser.new_page(viewport={"width": 1280, "height": 900}), []
    page.on("pageerror", lambda error: faults.append(str(error)))
    page.on("console", lambda line: line.type == "error" and faults.append(line.text))
    page.on("dialog", lambda dialog: (faults.append("a script ran"), dialog.dismiss()))

    def visit(address, home):
        def check(request):
            if not request.url.replace("ws:", "http:", 1).startswith((home, "data:", "blob:")):
                faults.append(f"outside request: {request.url}")

        page.on("request", check)
        page.on("websocket", check)
        page.goto(address)
        return page

    yield visit
    page.set_viewport_size({"width": 360, "height": 700})
    page.wait_for_function("document.documentElement.scrollWidth <= 360", timeout=5000)
    page.close()
    assert faults == []
