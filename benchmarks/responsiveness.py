"""How soon `tightmax explain` answers, and how soon the explorer answers a control.

    python benchmarks/responsiveness.py [--screenshots FOLDER]

A control is timed inside Chromium, from the key press to the frame after the numbers change.
"""

import argparse
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path

from playwright.sync_api import sync_playwright

TIGHTMAX = [sys.executable, "-m", "tightmax"]
REPEATS = 20
# Name, page, a button to press first, the slider, and the part that must change.
CONTROLS = [
    ("softmax", "", None, "Score 2", ".probabilities"),
    ("maps", "maps", None, "Temperature", ".details table"),
    ("bounds-1d", "bounds", None, "Radius of x₀", ".gaps"),
    ("bounds-2d", "bounds", "Two scores move", "Radius of x₀", ".gaps"),
    ("classifier", "classifier", None, "Temperature", ".ranking"),
]
WATCH = """selector => {
    const read = () => document.querySelector(selector).textContent, before = read();
    let start;
    addEventListener("keydown", event => start = event.timeStamp, {once: true, capture: true});
    window.answered = new Promise(resolve => new MutationObserver((_, observer) => {
        if (read() === before) return;
        observer.disconnect();
        requestAnimationFrame(() => setTimeout(() => resolve(performance.now() - start)));
    }).observe(document.body, {subtree: true, childList: true}));
}"""


def show(name, times):
    print(f"{name:12} median {statistics.median(times):4.0f} ms   slowest {max(times):4.0f} ms")


def explain_times():
    for _ in range(REPEATS // 2):
        start = time.perf_counter()
        subprocess.run([*TIGHTMAX, "explain", "102", "101", "100"], check=True, capture_output=True)
        yield 1e3 * (time.perf_counter() - start)


def control_times(page, slider, selector):
    for step in range(REPEATS):
        page.wait_for_timeout(100)
        page.evaluate(WATCH, selector)
        key = "ArrowUp" if step % 2 else "ArrowDown"
        page.get_by_role("slider", name=slider, exact=True).press(key)
        yield page.evaluate("window.answered")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--screenshots", type=Path, help="also save a picture of each view here")
    folder = parser.parse_args().screenshots
    show("explain", list(explain_times()))
    command = [*TIGHTMAX, "explore", "--port", "0", "--no-browser"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            address = server.stdout.readline().strip()
            with sync_playwright() as playwright:
                browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
                page = browser.new_page(viewport={"width": 1280, "height": 790})
                for name, path, button, slider, selector in CONTROLS:
                    page.goto(address + path)
                    page.wait_for_function("window.did_handshake")
                    if button:
                        page.get_by_role("button", name=button).click()
                    page.wait_for_timeout(500)
                    if folder:
                        page.screenshot(path=folder / f"explorer-{name}.png", full_page=bool(path))
                    show(name, list(control_times(page, slider, selector)))
        finally:
            server.terminate()


if __name__ == "__main__":
    main()
