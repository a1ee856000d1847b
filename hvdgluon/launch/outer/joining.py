"""What the ranks tell the leader, and what they get back."""

import atexit
import os
import sys
from contextlib import suppress
from functools import cache, partial

from hvdgluon.cores import core_quota
from hvdgluon.errors import HvdgluonError, JobError
from hvdgluon.launch.addresses import address_facing, interface_of, requested_address
from hvdgluon.launch.messages import Message
from hvdgluon.launch.outer.endpoint import Leader, find_leader
from hvdgluon.launch.outer.gathering import Gathering
from hvdgluon.launch.outer.key import derive, job_key
from hvdgluon.launch.outer_job import OuterJob, outer_job
from hvdgluon.launch.placement import Host, Slot, assign_hosts
from hvdgluon.launch.rendezvous import open_rendezvous
from hvdgluon.launch.spec import JobSpec
from kvstore.commands import SECRET_VARIABLE

_FAILURE_NOTICE_SECONDS = 15.0
_has_met = False


def join(job: OuterJob, leader: Leader, host: str, timeout: float) -> int | None:
    """Meet the other ranks, and set the variables that Horovod reads.

    `host` is equal for the ranks of one host. Returns this rank's share of its cores, or None if
    it has the host to itself.
    """
    endpoint, requested = leader.endpoint, requested_address()
    address = str(requested.ip) if requested else address_facing(endpoint.address)
    if not (interface := address and interface_of(address)):
        raise JobError(f"Rank {job.rank} has no route to the job's first host, {endpoint.address}.")
    own = {
        "host": host,
        "address": address,
        "interface": interface,
        "cores": sorted(os.sched_getaffinity(0)),
    }
    reply = _meet(job, leader, own, timeout)
    variables = reply["variables"]
    os.environ.setdefault("NCCL_SOCKET_IFNAME", variables.pop("NCCL_SOCKET_IFNAME", interface))
    os.environ.update(variables)
    return _threads(reply["host_cores"], int(variables["HOROVOD_LOCAL_SIZE"]))


def report_early_failure_at_exit() -> None:
    """If this task of srun ends before init(), the others must hear of it: srun lets them wait."""
    pid = os.getpid()

    def report() -> None:
        # Our launcher and its agents, which may be tasks too, never import MXNet.
        if os.getpid() != pid or _has_met or "mxnet" not in sys.modules:
            return
        with suppress(HvdgluonError):
            if (job := outer_job()) and job.launcher == "srun":
                error = f"Rank {job.rank} ended before it joined the job. See its own output."
                leader = find_leader(job, _FAILURE_NOTICE_SECONDS)
                _meet(job, leader, {"error": error}, _FAILURE_NOTICE_SECONDS)

    atexit.register(report)


def _meet(job: OuterJob, leader: Leader, own: Message, timeout: float) -> Message:
    global _has_met
    _has_met = True
    with job_key(leader) as read_key:
        key = cache(read_key)
        gathering = Gathering(job, leader.endpoint, key, timeout)
        if leader.is_this_rank:
            reply = gathering.lead(own, partial(_answer, leader.endpoint.address))
        else:
            reply = gathering.attend(own)
    # The leader's secret has crossed the network in the clear, so it is only a salt.
    variables = reply["variables"]
    variables[SECRET_VARIABLE] = derive(key(), variables[SECRET_VARIABLE])
    return reply


def _answer(address: str, ranks: list[Message]) -> list[Message]:
    # It stays open until the process ends: process sets and the stall log use it later.
    rendezvous = open_rendezvous(JobSpec([sys.executable], len(ranks)), address)
    slots = [Slot("worker", rank, 0, 1, threads=1) for rank in range(len(ranks))]
    hosts = [rank["host"] for rank in ranks]
    cores: dict[str, set[int]] = {}
    for rank in ranks:
        cores.setdefault(rank["host"], set()).update(rank["cores"])
    replies = []
    for slot in assign_hosts(slots, [Host(name=host) for host in hosts]):
        first = hosts.index(slot.host.name)
        variables = rendezvous.variables(slot)
        variables["HOROVOD_GLOO_IFACE"] = ranks[slot.rank]["interface"]
        variables["NCCL_SOCKET_IFNAME"] = ranks[slot.rank]["interface"]
        # Horovod groups the ranks by this name, and two nodes may have one address.
        variables["HOROVOD_HOSTNAME"] = f"{ranks[first]['address']}-{first}"
        host_cores = len(cores[slot.host.name])
        replies.append({"variables": variables, "host_cores": host_cores})
    return replies


def _threads(host_cores: int, local_size: int) -> int | None:
    if local_size == 1:
        return None
    limits = [
        len(os.sched_getaffinity(0)),
        min(host_cores, core_quota() or host_cores) // local_size,
    ]
    if (granted := os.environ.get("SLURM_CPUS_PER_TASK", "")).isdecimal():
        limits.append(int(granted))
    return max(1, min(limits))
