"""Drives `tightmax explore` in Chromium, and compares what it shows with the library."""

import http.client
import io
import os
import signal
import socket
import subprocess
import sys
from urllib.parse import urlsplit

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from playwright.sync_api import expect

import tightmax as tm
from tightmax.cli import main
from tightmax.teaching.logits import image_logits, text_logits

expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def address(browser, models):
    command = [sys.executable, "-m", "tightmax", "explore", "--port", "0", "--no-browser"]
    command += ["--text-model", models[0], "--image-model", models[1]]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=os.environ | {"HF_HUB_OFFLINE": "1"}, **pipes) as server:
        try:
            yield server.stdout.readline().strip()
            server.send_signal(signal.SIGINT)
            assert "Traceback" not in server.communicate(timeout=30)[1]
        finally:
            server.kill()


@pytest.fixture
def view(visit, address):
    def view(path):
        page = visit(address + path, address)
        page.wait_for_function("window.did_handshake")
        return page

    return view


def press(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def slide(page, name, key):
    """An arrow moves a slider by one step, and a page key by ten."""
    page.get_by_role("slider", name=name, exact=True).press(key)


def shows(page, selector, values, style):
    expect(page.locator(selector)).to_have_text([format(value, style) for value in values])


def test_scores_shift_and_temperature_move_the_numbers(view):
    page, x = view(""), np.ones(7)
    press(page, "Equal")
    shows(page, ".probabilities span", tm.softmax(x), ".3f")
    slide(page, "Score 2", "PageUp")
    x[2] += 1
    shows(page, ".probabilities span", tm.softmax(x), ".3f")
    slide(page, "Temperature", "PageUp")
    shows(page, ".probabilities span", tm.softmax(x, temperature=1.5), ".3f")
    slide(page, "Shift", "PageUp")
    shows(page, ".exponents span", (x - 10) / 1.5, ".4g")
    shows(page, ".probabilities span", tm.softmax(x, temperature=1.5), ".3f")
    press(page, "Overflow")
    expect(page.locator(".trials")).to_contain_text("overflow: exp passes")


def test_typed_labels_stay_text_and_a_word_is_named(view):
    page = view("")
    page.get_by_label("Your own scores").fill("<script>=2, [red]=1, <i>x</i>=0")
    expect(page.locator(".names span")).to_have_text(["<script>", "[red]", "<i>x</i>"])
    page.get_by_label("Your own scores").fill("2 <b>banana</b>")
    expect(page.locator(".controls .bad")).to_contain_text("'<b>banana</b>' is not a number")


def test_maps_are_compared(view):
    page = view("maps")
    slide(page, "Lead x₀ − x₁", "PageDown")
    page.get_by_role("checkbox", name="taylor_softmax").click()
    maps = tm.softmax, tm.sparsemax, tm.entmax, tm.stablemax, tm.taylor_softmax
    shows(page, ".share", [each([3, 1])[0] for each in maps], ".4f")
    expect(page.locator(".chart path[stroke='#e69f00']")).to_have_count(2)


def test_the_box_moves_in_one_and_two_dimensions(view):
    def gaps(lower, upper, row):
        centre = np.mean([lower, upper], axis=0)
        for method in ("interval", "shi", "lin", "er", "lse", "vertex", "centred", "joint"):
            planes = tm.softmax_planes(lower, upper, method, row)
            yield (planes.upper(centre) - planes.lower(centre))[0]

    page = view("bounds")
    slide(page, "Radius of x₀", "PageDown")
    shows(page, ".share", gaps([-0.2, 0], [1.8, 0], [1, 0]), ".3g")
    press(page, "lse")
    expect(page.locator(".legend")).to_contain_text("lower curve 2")
    press(page, "Two scores move")
    press(page, "p₀ − p₁")
    shows(page, ".share", gaps([-0.2, -1.5, 0], [1.8, 1.5, 0], [1, -1, 0]), ".3g")
    expect(page.locator(".heat img")).to_have_count(3)


def test_classifiers_read_a_digit_a_sentence_and_a_photo(view, models):
    page = view("classifier")
    press(page, "Image 3")
    expect(page.locator(".ranking .name").first).to_have_text("7")

    def shows_logits(found):
        order = np.argsort(-found.scores)
        expect(page.locator(".ranking .name")).to_have_text([found.labels[i] for i in order])
        shows(page, ".ranking .figure:not(.share)", found.scores[order], ".4g")

    press(page, "Sentence")
    page.get_by_label("Your sentence").fill("good bad " * 20)
    press(page, "Classify")
    shows_logits(text_logits(models[0], "good bad " * 20))

    def choose(content):
        with page.expect_file_chooser() as chooser:
            press(page, "Choose a photo")
        chooser.value.set_files({"name": "<i>.png", "mimeType": "image/png", "buffer": content})

    press(page, "Photo")
    choose(b"words")
    expect(page.locator(".details")).to_contain_text("<i>.png: not an intact image")
    photo, content = Image.new("RGB", (20, 10), "orange"), io.BytesIO()
    photo.save(content, "png")
    choose(content.getvalue())
    shows_logits(image_logits(models[1], photo))


def test_only_this_machine_is_served(address):
    place = urlsplit(address)
    assert place.hostname == "127.0.0.1"
    for host, status in (("localhost", 200), ("elsewhere.invalid", 400)):
        connection = http.client.HTTPConnection(place.hostname, place.port)
        connection.request("GET", "/", headers={"Host": host})
        assert connection.getresponse().status == status
        connection.close()


def test_a_busy_port_gets_a_message(capsys):
    with socket.create_server(("127.0.0.1", 0)) as busy:
        assert main(["explore", "--port", str(busy.getsockname()[1])]) == 2
    assert "try --port 0" in capsys.readouterr().err


def test_a_model_without_trained_safetensors_is_refused(models, tmp_path):
    encoder = transformers.AutoModel.from_pretrained(models[0])
    for name in ("headless", "pickled"):
        encoder.save_pretrained(tmp_path / name)
        transformers.AutoTokenizer.from_pretrained(models[0]).save_pretrained(tmp_path / name)
    (tmp_path / "pickled/model.safetensors").unlink()
    torch.save(encoder.state_dict(), tmp_path / "pickled/pytorch_model.bin")
    for name, message in (("headless", "no trained classifier"), ("pickled", "safetensors")):
        with pytest.raises(tm.InputError, match=message):
            text_logits(str(tmp_path / name), "good")
