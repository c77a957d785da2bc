"""Tiny classifiers, and a browser that reports console errors and outside requests."""

import os
import shutil

import pytest
import torch
import transformers
from playwright.sync_api import sync_playwright

BROWSERS = ("chromium", "google-chrome", "chromium-browser")
LABELS = ["<script>alert(1)</script>", "[red]", "${alert(1)}`"]


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """Folders with a tiny sentence classifier and a tiny image classifier."""
    text, image = (str(tmp_path_factory.mktemp(name)) for name in ("text", "image"))
    torch.manual_seed(0)
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "bad"]
    shared = {"hidden_size": 8, "intermediate_size": 8, "initializer_range": 1.0}
    shared |= {
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
        "id2label": dict(enumerate(LABELS)),
    }
    config = transformers.BertConfig(vocab_size=len(words), max_position_embeddings=16, **shared)
    transformers.BertForSequenceClassification(config).save_pretrained(text)
    transformers.BertTokenizer({word: i for i, word in enumerate(words)}).save_pretrained(text)
    config = transformers.ViTConfig(image_size=8, patch_size=4, **shared)
    transformers.ViTForImageClassification(config).save_pretrained(image)
    with open(f"{image}/preprocessor_config.json", "w") as file:
        file.write('{"image_processor_type": "ViTImageProcessor", "size": 8}')
    return text, image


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
