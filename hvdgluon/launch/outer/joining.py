"""What the ranks tell the leader, and what they get back."""

import atexit
import hmac
import os
import secrets
import sys
from contextlib import suppress
from functools import partial

from hvdgluon.cores import core_quota
from hvdgluon.errors import HvdgluonError, JobError
from hvdgluon.launch.outer import network
from hvdgluon.launch.outer.endpoint import Endpoint, find_endpoint
from hvdgluon.launch.outer.meeting import Message, meet
from hvdgluon.launch.outer.user_key import user_key
from hvdgluon.launch.outer_job import OuterJob, outer_job
from hvdgluon.launch.placement import Host, Slot, assign_hosts
from hvdgluon.launch.remote.addresses import address_facing
from hvdgluon.launch.rendezvous import open_rendezvous
from hvdgluon.launch.spec import JobSpec
from kvstore.commands import SECRET_VARIABLE

_FAILURE_NOTICE_SECONDS = 15.0
_has_met = False


def join(job: OuterJob, endpoint: Endpoint, host: str, timeout: float) -> int | None:
    """Meet the other ranks, and set the variables that Horovod reads.

    `host` is equal for the ranks of one host. Returns this rank's share of its cores, or None if
    it has the host to itself.
    """
    global _has_met
    requested = network.requested_address()
    address = str(requested.ip) if requested else address_facing(endpoint.address)
    if not (interface := address and network.interface_of(address)):
        raise JobError(f"Rank {job.rank} has no route to the job's first host, {endpoint.address}.")
    # The key itself never travels. Ranks with different keys go without a secret.
    key = os.environ.get(SECRET_VARIABLE) or endpoint.key or user_key()
    own = {
        "host": host,
        "address": address,
        "interface": interface,
        "cores": sorted(os.sched_getaffinity(0)),
        "key": key and _derive(key, "fingerprint", endpoint.identity),
    }
    _has_met = True
    reply = meet(job, endpoint, own, partial(_answer, endpoint.address), timeout)

    variables = reply["variables"]
    os.environ.setdefault("NCCL_SOCKET_IFNAME", variables.pop("NCCL_SOCKET_IFNAME", interface))
    os.environ.update(variables)
    if key and reply["nonce"]:
        os.environ[SECRET_VARIABLE] = _derive(key, "secret", reply["nonce"])
    else:
        os.environ.pop(SECRET_VARIABLE, None)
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
                endpoint = find_endpoint(job, _FAILURE_NOTICE_SECONDS)
                meet(job, endpoint, {"error": error}, list, _FAILURE_NOTICE_SECONDS)

    atexit.register(report)


def _answer(address: str, ranks: list[Message]) -> list[Message]:
    # It stays open until the process ends: process sets and the stall log use it later.
    rendezvous = open_rendezvous(JobSpec([sys.executable], len(ranks)), address)
    slots = [Slot("worker", rank, 0, 1, threads=1) for rank in range(len(ranks))]
    hosts = [rank["host"] for rank in ranks]
    nonce = secrets.token_hex(16) if len({rank["key"] for rank in ranks}) == 1 else None
    cores: dict[str, set[int]] = {}
    for rank in ranks:
        cores.setdefault(rank["host"], set()).update(rank["cores"])
    replies = []
    for slot in assign_hosts(slots, [Host(name=host) for host in hosts]):
        first = hosts.index(slot.host.name)
        variables = rendezvous.variables(slot)
        del variables[SECRET_VARIABLE]
        variables["HOROVOD_GLOO_IFACE"] = ranks[slot.rank]["interface"]
        variables["NCCL_SOCKET_IFNAME"] = ranks[slot.rank]["interface"]
        # Horovod groups the ranks by this name, and two nodes may have one address.
        variables["HOROVOD_HOSTNAME"] = f"{ranks[first]['address']}-{first}"
        host_cores = len(cores[slot.host.name])
        replies.append({"variables": variables, "nonce": nonce, "host_cores": host_cores})
    return replies


def _derive(key: str, purpose: str, salt: str) -> str:
    return hmac.digest(os.fsencode(key), f"{purpose} {salt}".encode(), "sha256").hex()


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
