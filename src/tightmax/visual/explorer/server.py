"""Serves the explorer to this machine alone."""

import gc
import os
import socket
from collections.abc import Awaitable, Callable
from functools import partial

from tightmax.errors import InputError, MissingExtraError

try:
    import uvicorn
    from fastapi import FastAPI, Request, Response
    from fastapi.middleware.trustedhost import TrustedHostMiddleware
    from nicegui import ui
except ImportError as error:
    raise MissingExtraError("tightmax explore", "explore") from error

HOST = "127.0.0.1"
# The browser itself then refuses any request to another host. Vue needs inline scripts and eval.
_POLICY = "default-src 'self' 'unsafe-inline' 'unsafe-eval' data: blob:; frame-ancestors 'none'"
_ICON = (
    '<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 16 16">'
    '<path fill="#0072b2" d="M1 11h4v4H1zM6 1h4v14H6zM11 8h4v7h-4z"/></svg>'
)


def serve(port: int, text_model: str, image_model: str, ready: Callable[[str], None]) -> None:
    """Run until interrupted. `ready` gets the address once it accepts connections."""
    try:
        listener = socket.create_server((HOST, port))
    except OSError as error:
        cause = os.strerror(error.errno or 0)
        raise InputError(f"cannot listen on port {port}: {cause}; try --port 0") from None
    # Compiling a kernel would stall a control for seconds, and these arrays are tiny.
    os.environ["TIGHTMAX_KERNELS"] = "never"
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    with listener:
        # Without this, the small messages that answer a control wait for each other.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        config = uvicorn.Config(_application(text_model, image_model), log_level="warning")
        gc.freeze()  # a full collection over torch's objects would pause a control
        ready(f"http://{HOST}:{listener.getsockname()[1]}/")
        uvicorn.Server(config).run([listener])


def _application(text_model: str, image_model: str) -> FastAPI:
    from tightmax.visual.explorer.bounds_view import BoundsView
    from tightmax.visual.explorer.classifier_view import ClassifierView
    from tightmax.visual.explorer.maps_view import MapsView
    from tightmax.visual.explorer.softmax_view import SoftmaxView

    def add(path: str, view: Callable[[], object]) -> None:
        @ui.page(path)
        def page() -> None:
            view()

    add("/", SoftmaxView)
    add("/maps", MapsView)
    add("/bounds", BoundsView)
    add("/classifier", partial(ClassifierView, text_model, image_model))

    app = FastAPI(openapi_url=None)
    # Another site's name must not become a way in by resolving to this address.
    app.add_middleware(TrustedHostMiddleware, allowed_hosts=[HOST, "localhost"])

    @app.middleware("http")
    async def confine(request: Request, answer: Callable[..., Awaitable[Response]]) -> Response:
        response = await answer(request)
        response.headers["Content-Security-Policy"] = _POLICY
        return response

    ui.run_with(
        app,
        title="tightmax",
        favicon=_ICON,
        language="en-US",
        tailwind=False,
        gzip_middleware_factory=None,
        show_welcome_message=False,
    )
    return app
