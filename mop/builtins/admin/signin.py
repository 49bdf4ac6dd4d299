"""The admin token, and the address that signs a browser in with it."""

import os
import secrets
from pathlib import Path

TOKEN_FILE = "admin.token"


def stored_token(state_dir: str) -> str:
    """Made on first use, whole or not at all."""
    path = Path(state_dir, TOKEN_FILE)
    if not path.exists() or not path.read_text().strip():
        draft = path.with_suffix(".new")
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "w") as file:
            file.write(secrets.token_urlsafe(32))
        draft.replace(path)
    return path.read_text().strip()


def address(host: str, port: int) -> str:
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://{f'[{host}]' if ':' in host else host}:{port}/dashboard"
