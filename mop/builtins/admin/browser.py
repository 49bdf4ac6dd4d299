"""What a browser needs. A proxy may add TLS and a path prefix unseen, so no address here is absolute."""

from pathlib import Path

from starlette.requests import Request
from starlette.responses import RedirectResponse, Response

PAGE = Path(__file__).with_name("dashboard")


def is_of_the_page(path: str) -> bool:
    """Its files hold nothing of the application."""
    return path == "/dashboard" or path.startswith("/assets/")


def to_dashboard(request: Request) -> Response:
    return RedirectResponse("../" * (request.scope["raw_path"].count(b"/") - 1) + "dashboard", 303)
