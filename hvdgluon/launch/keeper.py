"""The parent of one process of a job, which sees to it that nothing outlives the job.

    python -I -S keeper.py REPORT_FD CORES NETWORK_NAMESPACE_FD COMMAND...

CORES and NETWORK_NAMESPACE_FD may be empty, to keep those of the launcher.

It runs the command and writes the exit status to REPORT_FD. Then, or as soon as its standard
input closes or speaks (but for ASK_TO_STOP), it ends every descendant. The kernel closes that
pipe when the launcher dies, so even SIGKILL leaves nothing. It imports little, because it starts
once for each process.
"""

import contextlib
import ctypes
import fcntl
import os
import select
import signal
import sys
import time
from collections.abc import Iterator

GRACE_SECONDS = 2.0  # from SIGTERM to SIGKILL
ASK_TO_STOP = b"T"  # the command alone gets SIGTERM, once, and may take its time
SCRATCH_VARIABLE = "HVDGLUON_SCRATCH"  # a name for a temporary folder; the command gets its path
_PR_SET_CHILD_SUBREAPER = 36
_CLONE_NEWNET = 0x40000000
_CANNOT_EXECUTE = 126  # as in a shell


def main() -> None:
    report, cores, namespace, command = int(sys.argv[1]), sys.argv[2], sys.argv[3], sys.argv[4:]
    os.set_inheritable(report, False)
    # Orphans, daemons in sessions of their own included, become our children and not init's.
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    if cores:
        os.sched_setaffinity(0, map(int, cores.split(",")))
    # Slurm signals every process of a job. The workers should save then, and need the servers.
    is_under_slurm = "SLURM_JOB_ID" in os.environ
    is_shielded = is_under_slurm and os.environ.get("DMLC_ROLE") in ("server", "scheduler")
    if is_under_slurm:
        signal.signal(signal.SIGUSR1, signal.SIG_IGN)  # the launcher makes a SIGTERM of it
    signals = _signal_pipe()
    signal.pthread_sigmask(signal.SIG_SETMASK, [])  # child.py blocks the stop signals until now
    try:
        status = _run(command, signals, is_shielded) if _enter(namespace) else _CANNOT_EXECUTE
        if status is not None:
            # Before the clean-up, so that the launcher sees deaths in their true order.
            with contextlib.suppress(BrokenPipeError):
                os.write(report, str(status).encode())
    finally:
        _end_descendants(0 if is_shielded else GRACE_SECONDS)


def scratch_name() -> str:
    return f"hvdgluon-{os.urandom(6).hex()}"


@contextlib.contextmanager
def scratch_folder(name: str = "") -> Iterator[str]:
    """All who name it on this host share it, and the last of them deletes it."""
    import shutil
    import tempfile

    path = os.path.join(os.path.realpath(tempfile.gettempdir()), name or scratch_name())
    while True:
        with contextlib.suppress(FileExistsError):
            os.mkdir(path, 0o700)
        with contextlib.suppress(FileNotFoundError):
            folder = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
            fcntl.flock(folder, fcntl.LOCK_SH)
            if os.fstat(folder).st_nlink:  # or the last holder has just deleted it
                break
            os.close(folder)
    if os.fstat(folder).st_uid != os.getuid():
        sys.exit(f"{path} belongs to another user. Set TMPDIR to a folder of your own.")
    try:
        yield path
    finally:
        fcntl.flock(folder, fcntl.LOCK_UN)
        with contextlib.suppress(BlockingIOError):
            fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(path, ignore_errors=True)
        os.close(folder)


def _enter(namespace: str) -> bool:
    """Whether the command may start: it must never run in the wrong network."""
    if not namespace:
        return True
    failed = ctypes.CDLL(None, use_errno=True).setns(int(namespace), _CLONE_NEWNET)
    if failed:
        reason = os.strerror(ctypes.get_errno())
        print(f"Cannot enter the lab's network: {reason}. Run as root.", file=sys.stderr)
    os.close(int(namespace))
    return not failed


def _signal_pipe() -> int:
    """A descriptor that yields the number of each signal that arrives."""
    reader, writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(writer)
    for number in (signal.SIGCHLD, signal.SIGHUP, signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: None)
    return reader


def _run(command: list[str], signals: int, blocks_sigterm: bool) -> int | None:
    """The command's status (negative for a signal), or None if the launcher let go first."""
    launcher = os.getppid()
    try:
        child = os.posix_spawnp(
            command[0],
            command,
            os.environ,
            file_actions=[(os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0)],
            setsigdef=[signal.SIGPIPE, signal.SIGXFSZ],  # which Python ignores
            setsigmask=[signal.SIGTERM] * blocks_sigterm,
        )
    except OSError as error:
        print(f"Cannot run {command[0]!r}: {error.strerror}.", file=sys.stderr)
        return _CANNOT_EXECUTE
    withheld = {signal.SIGCHLD}
    # A fork of the launcher may hold the pipe open after its death, hence the second check.
    while os.getppid() == launcher:
        ready, _, _ = select.select([sys.stdin.fileno(), signals], [], [], 1.0)
        numbers = list(os.read(signals, 256)) if signals in ready else []
        if sys.stdin.fileno() in ready:
            if os.read(sys.stdin.fileno(), 1) != ASK_TO_STOP:
                break
            numbers.append(signal.SIGTERM)
        for number in numbers:
            if number not in withheld:
                os.kill(child, number)
            # One stop can come from the agent, the launcher and Slurm. A second SIGTERM would
            # interrupt a handler that is saving.
            if number == signal.SIGTERM:
                withheld.add(signal.SIGTERM)
        if child in (statuses := _reap()):
            return statuses[child]
    return None


def _reap() -> dict[int, int]:
    statuses = {}
    with contextlib.suppress(ChildProcessError):
        while (result := os.waitpid(-1, os.WNOHANG))[0]:
            statuses[result[0]] = os.waitstatus_to_exitcode(result[1])
    return statuses


def _has_children() -> bool:
    _reap()
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True


def _end_descendants(grace_seconds: float) -> None:
    if _has_children():
        _signal_descendants(signal.SIGTERM)
    deadline = time.monotonic() + grace_seconds
    while _has_children():
        if time.monotonic() > deadline:
            _signal_descendants(signal.SIGKILL)
        time.sleep(0.01)


def _signal_descendants(number: int) -> None:
    children: dict[int, list[int]] = {}
    for entry in filter(str.isdecimal, os.listdir("/proc")):
        with contextlib.suppress(OSError, IndexError), open(f"/proc/{entry}/stat", "rb") as stat:
            parent = int(stat.read().rpartition(b")")[2].split()[1])
            children.setdefault(parent, []).append(int(entry))
    pending = children.pop(os.getpid(), [])
    while pending:
        pid = pending.pop()
        pending += children.pop(pid, [])
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.kill(pid, number)


if __name__ == "__main__":
    with contextlib.ExitStack() as stack:
        if scratch := os.environ.get(SCRATCH_VARIABLE):
            os.environ[SCRATCH_VARIABLE] = stack.enter_context(scratch_folder(scratch))
        main()
