"""Network namespaces that have no name, so that none can be left behind.

Only descriptors and processes hold one. When the last has gone, by whatever death, the kernel
removes the namespace and every link in it.
"""

import ctypes
import os
import shutil
import subprocess
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from hvdgluon.errors import UsageError

Result = TypeVar("Result")

_CLONE_NEWNET = 0x40000000
_TOOL_SECONDS = 60


class Namespace:
    """A new, empty network namespace."""

    def __init__(self) -> None:
        def create() -> int:
            _call_libc("unshare", _CLONE_NEWNET)
            return os.open("/proc/thread-self/ns/net", os.O_RDONLY)

        try:
            self.descriptor = _in_new_thread(create)
        except PermissionError as error:
            raise UsageError(
                "The network lab needs the right to make network namespaces: "
                "CAP_SYS_ADMIN and CAP_NET_ADMIN. Run it as root, or under "
                "`unshare --user --map-root-user`. Start a container with "
                "`--cap-add SYS_ADMIN --cap-add NET_ADMIN`."
            ) from error
        except OSError as error:
            raise UsageError(
                f"The network lab could not make a network namespace: {error.strerror}. "
                "It needs a kernel with CONFIG_NET_NS, and room under `ulimit -n` and "
                "`sysctl user.max_net_namespaces`."
            ) from error

    def call(self, function: Callable[[], Result]) -> Result:
        """Call it inside. The sockets, threads and processes that it makes stay there."""

        def enter_and_call() -> Result:
            _call_libc("setns", self.descriptor, _CLONE_NEWNET)
            return function()

        return _in_new_thread(enter_and_call)

    def configure(self, tool: str, commands: Sequence[str], pass_fds: Sequence[int] = ()) -> None:
        """Run commands of `ip` or `tc` inside."""
        program = find_tool(tool)
        result = self.call(
            lambda: subprocess.run(
                [program, "-batch", "-"],
                input="".join(f"{command}\n" for command in commands),
                pass_fds=pass_fds,
                capture_output=True,
                text=True,
                timeout=_TOOL_SECONDS,
            )
        )
        if result.returncode:
            raise UsageError(
                f"The network lab could not set up its links. `{tool}` said: "
                f"{' '.join(result.stderr.split())}. It needs root's CAP_NET_ADMIN (in a "
                "container: `--cap-add NET_ADMIN`), and the kernel modules veth, bridge and "
                "sch_tbf."
            )

    def close(self) -> None:
        os.close(self.descriptor)


def find_tool(name: str) -> str:
    # An ordinary user's PATH lacks the sbin folders.
    program = shutil.which(name) or shutil.which(name, path="/usr/sbin:/sbin")
    if program is None:
        raise UsageError(
            f"The network lab needs the `{name}` command. "
            "Install iproute2, for example: apt-get install iproute2"
        )
    return program


def _in_new_thread(function: Callable[[], Result]) -> Result:
    """A namespace belongs to a thread. This one ends, so no thread of the caller's ever moves."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(function).result()


def _call_libc(name: str, *arguments: int) -> None:
    """`os.unshare` and `os.setns` came only with Python 3.12."""
    if getattr(ctypes.CDLL(None, use_errno=True), name)(*arguments):
        number = ctypes.get_errno()
        raise OSError(number, os.strerror(number))
