"""`tightmax explore`: the interactive page."""

import threading
import webbrowser
from typing import Annotated

import typer

from tightmax.cli.terminal import say

TEXT_MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
IMAGE_MODEL = "microsoft/resnet-50"


def explore(
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free port.")] = 8765,
    browser: Annotated[bool, typer.Option(help="Open the page in a browser.")] = True,
    text_model: Annotated[
        str, typer.Option(metavar="NAME", help="A sentence classifier: a folder or a hub name.")
    ] = TEXT_MODEL,
    image_model: Annotated[
        str, typer.Option(metavar="NAME", help="An image classifier: a folder or a hub name.")
    ] = IMAGE_MODEL,
) -> None:
    """Explore softmax, its relatives and its bounds in a browser, on this machine only."""
    from tightmax.visual.explorer.server import serve

    def ready(address: str) -> None:
        print(address, flush=True)
        say("The explorer is running at that address. Ctrl-C stops it.")
        if browser:
            threading.Thread(target=webbrowser.open, args=[address], daemon=True).start()

    serve(port, text_model, image_model, ready)
