"""A key that only this user can read. Hosts that share the home folder share the key."""

import os
import secrets
import tempfile
from contextlib import suppress
from pathlib import Path


def user_key() -> str | None:
    """None if it can be neither read nor made."""
    with suppress(OSError, RuntimeError, ValueError):
        state = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state")
        path = state / "hvdgluon" / "key"
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile("w", dir=path.parent) as file:
                file.write(secrets.token_hex(32))
                file.flush()
                with suppress(FileExistsError):  # another rank was faster
                    os.link(file.name, path)
        status = path.stat()
        if status.st_uid == os.getuid() and not status.st_mode & 0o077:
            return path.read_text().strip() or None
    return None
