"""The key by which the ranks of another launcher know each other."""

import hmac
import os
import secrets
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import platformdirs

from hvdgluon.errors import UsageError
from hvdgluon.launch.meeting import SECRET_CURE, users_secret
from hvdgluon.launch.outer.endpoint import Leader
from kvstore.commands import job_secret

_SBCAST_SECONDS = 60
_ON_EVERY_HOST = Path("/tmp")  # TMPDIR may differ from node to node


@contextmanager
def job_key(leader: Leader) -> Iterator[Callable[[], bytes]]:
    """Yields the function that reads it. It works once the leader listens.

    A secret that the user has set comes first, and then what the launcher carries. torchrun
    carries nothing privately: whoever reaches its store can read it.
    """
    if key := users_secret() or job_secret() or leader.key:
        yield lambda: key
        return
    identity = leader.endpoint.identity
    sent = _ON_EVERY_HOST / f"hvdgluon-{os.getuid()}-{identity}.key"

    def from_home() -> bytes:
        return derive(user_key(), identity).encode()

    if leader.is_this_rank and leader.slurm_step:
        _send_through_slurm(from_home(), leader.slurm_step, sent)
    try:
        yield from_home if leader.is_this_rank else lambda: _read_private(sent) or from_home()
    finally:
        with suppress(OSError):
            sent.unlink()


def derive(key: bytes, salt: str) -> str:
    return hmac.digest(key, salt.encode(), "sha256").hex()


def user_key() -> bytes:
    """Only this user can read it. Hosts that share the home folder share the key."""
    in_home = platformdirs.user_state_path("hvdgluon") / "key"
    for path in (in_home, _ON_EVERY_HOST / f"hvdgluon-{os.getuid()}.key"):
        if not os.path.exists(path):
            with suppress(OSError):  # no home to write to, or another rank was faster
                path.parent.mkdir(parents=True, exist_ok=True)
                with _in_a_file(secrets.token_hex(32).encode(), path.parent) as made:
                    os.link(made, path)
        if key := _read_private(path):
            return key
    raise UsageError(f"The job has no secret, and none can be kept in {in_home}. {SECRET_CURE}")


def _send_through_slurm(key: bytes, step: str, destination: Path) -> None:
    """A container may have no sbcast. Ranks that share a home folder still meet."""
    with suppress(OSError, subprocess.TimeoutExpired), _in_a_file(key, None) as source:
        command = ["sbcast", "--force", "--preserve", f"--jobid={step}", source, str(destination)]
        subprocess.run(command, capture_output=True, timeout=_SBCAST_SECONDS)


@contextmanager
def _in_a_file(key: bytes, folder: Path | None) -> Iterator[str]:
    with tempfile.NamedTemporaryFile(dir=folder) as file:
        file.write(key)
        file.flush()
        yield file.name


def _read_private(path: Path) -> bytes | None:
    """A file that another user could have written or read is no key."""
    with suppress(OSError):
        status = path.lstat()
        if status.st_uid == os.getuid() and not path.stat().st_mode & 0o077:
            return path.read_bytes().strip() or None
    return None
