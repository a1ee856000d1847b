"""The first process that imports hvdgluon in a rank's environment is that rank.

A program that it starts runs alone, also before `init()`. If the importer was only a wrapper of
the real script, every rank would then train by itself. So it fails if it never joins.
"""

import os
import socket
from contextlib import suppress

from hvdgluon.errors import UsageError
from hvdgluon.launch import outer_job
from hvdgluon.launch.exits import finish_at_exit


def take_place() -> None:
    with suppress(UsageError):  # init() reports malformed variables
        if outer_job.engine() != "local":
            outer_job.reserve_place()
            _fail_if_only_children_join()


def report_running_alone() -> None:
    for pid in outer_job.waiting_holders():
        with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as holder:
            holder.sendto(b"alone", socket.MSG_DONTWAIT, _address(pid))


def _fail_if_only_children_join() -> None:
    reports = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
    with suppress(OSError):  # a container that shares our network has the same process id
        reports.bind(_address(os.getpid()))

    def check() -> None:
        with reports, suppress(BlockingIOError):
            if os.getpid() in outer_job.waiting_holders() and reports.recv(8, socket.MSG_DONTWAIT):
                raise UsageError(
                    "This process was the first to import hvdgluon, so it is the rank, but it "
                    "never called init(). A program that it started did, and ran alone. Launch "
                    "that program itself, or do not import hvdgluon in the one that starts it."
                )

    finish_at_exit(check, "hvdgluon: ")


def _address(pid: int) -> str:
    return f"\0hvdgluon-rank-{pid}"  # an abstract name, which goes with its process
