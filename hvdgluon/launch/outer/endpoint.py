"""Where the ranks meet, from what each launcher tells them."""

import os
import random
import re
import secrets
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from ipaddress import IPv4Interface

from hvdgluon.errors import UsageError
from hvdgluon.launch.addresses import (
    address_facing,
    interface_of,
    is_loopback,
    outward_address,
    own_addresses,
    requested_address,
    resolve,
)
from hvdgluon.launch.host_ranges import expand_list
from hvdgluon.launch.meeting import Endpoint
from hvdgluon.launch.outer import open_mpi
from hvdgluon.launch.outer_job import ALONE_HINT, OuterJob, read_number
from hvdgluon.launch.placement import LOOPBACK

_PORTS = range(20000, 29000)  # below torchrun's, Kubernetes' and those that the kernel hands out
_PORT_CHOICES = 8
_SCONTROL_SECONDS = 20


@dataclass(frozen=True)
class Leader:
    """The rank that listens."""

    endpoint: Endpoint
    is_this_rank: bool
    key: bytes | None = None
    """A secret that the launcher's own channel has already brought to all ranks."""
    slurm_step: str | None = None
    """As JOB.STEP, if it has several nodes. Slurm can carry a secret to them."""


def find_leader(job: OuterJob, timeout: float) -> Leader:
    if job.launcher == "srun":
        return _under_slurm(job)
    if job.launcher == "mpirun":
        return _under_open_mpi(job)
    if job.launcher == "torchrun":
        return _at_master(job, timeout)
    raise UsageError(
        f"An MPI other than Open MPI has started {job.size} processes, and this Horovod is built "
        "without MPI, so they cannot find each other. Start the job with `hvdgluon run`, srun or "
        f"Open MPI's mpirun, or build Horovod with this MPI. {ALONE_HINT}"
    )


def _ports_of(identity: str) -> list[int]:
    return random.Random(identity).sample(_PORTS, _PORT_CHOICES)


def _under_slurm(job: OuterJob) -> Leader:
    """The first task of the first node leads. Slurm need not put rank 0 there."""
    try:
        nodes = expand_list(os.environ["SLURM_STEP_NODELIST"])
    except (KeyError, ValueError) as error:
        raise UsageError(f"Cannot read SLURM_STEP_NODELIST ({error}). {ALONE_HINT}") from None
    # A heterogeneous step numbers its nodes by group, but lists them by name.
    if (own := os.environ.get("SLURMD_NODENAME")) in nodes:
        on_first = own == nodes[0]
    else:  # a container may get only the variables that begin with SLURM_
        on_first = len(nodes) == 1 or read_number(os.environ, "SLURM_NODEID") == 0
    address = LOOPBACK if len(nodes) == 1 else _node_address(nodes[0])
    if len(nodes) > 1 and on_first and (is_loopback(address) or not interface_of(address)):
        # Debian maps a host's own name to 127.0.1.1, and only the other hosts know better.
        peer = _node_address(nodes[-1])
        address = address if is_loopback(peer) else address_facing(peer) or address
    leads = on_first and read_number(os.environ, "SLURM_LOCALID") == 0
    step = f"{os.environ.get('SLURM_JOB_ID')}.{os.environ['SLURM_STEP_ID']}"
    endpoint = Endpoint(job.identity(), address, _ports_of(job.identity()))
    return Leader(endpoint, leads, slurm_step=step if len(nodes) > 1 else None)


def _node_address(node: str) -> str:
    """Slurm's name for a node need not be a host name. A container may have no scontrol."""
    name = node
    with suppress(OSError, subprocess.TimeoutExpired):
        command = ["scontrol", "show", "node", node]
        shown = subprocess.run(command, capture_output=True, text=True, timeout=_SCONTROL_SECONDS)
        if found := re.search(r"\bNodeAddr=(\S+)", shown.stdout):
            name = found[1]
    if address := resolve(name):
        return address
    raise UsageError(
        f"Cannot find the address of the Slurm node {node}: {name!r} does not resolve. Put "
        "scontrol on the tasks' PATH, or add the node to /etc/hosts."
    )


def _under_open_mpi(job: OuterJob) -> Leader:
    requested = requested_address()
    addresses = [requested] if requested else own_addresses()
    own = {
        "addresses": [str(address) for address in addresses if not address.is_loopback],
        "identity": secrets.token_hex(8),
        "key": secrets.token_hex(32) if job.rank == 0 else None,
    }
    ranks = open_mpi.allgather(own, job.size)
    address = choose_address([[*map(IPv4Interface, rank["addresses"])] for rank in ranks])
    identity, key = ranks[0]["identity"], ranks[0]["key"]
    return Leader(Endpoint(identity, address, _ports_of(identity)), job.rank == 0, key.encode())


def choose_address(ranks: Sequence[Sequence[IPv4Interface]]) -> str:
    """Of rank 0's addresses, the one whose subnet holds the most other hosts."""
    others = {address.ip for rank in ranks if set(rank) != set(ranks[0]) for address in rank}
    # Every host may have the same address on a bridge of its own, as Docker's is.
    unique = [address for address in ranks[0] if address.ip not in others]
    if not (others and unique):
        return LOOPBACK
    return str(max(unique, key=lambda own: sum(other in own.network for other in others)).ip)


def _at_master(job: OuterJob, timeout: float) -> Leader:
    env = os.environ
    name = env.get("MASTER_ADDR", "").strip()
    if not name:
        raise UsageError(
            f"WORLD_SIZE is {job.size}, but MASTER_ADDR is not set. Set it to the host of rank 0, "
            f"and MASTER_PORT to a free port there. {ALONE_HINT}"
        )
    if ":" in name:
        raise UsageError(f"MASTER_ADDR must be a host name or an IPv4 address, not {name!r}.")
    port = read_number(env, "MASTER_PORT", range(1, 1 << 16))
    ports = _ports_of(job.identity())
    if "TORCHELASTIC_RUN_ID" not in env:  # torchrun's own store has that port
        ports.insert(0, port)
    if env.get("LOCAL_WORLD_SIZE") == str(job.size):
        return Leader(Endpoint(job.identity(), LOOPBACK, ports), job.rank == 0)
    address = _await_name(name, timeout)
    if is_loopback(address):
        # Debian maps a host's own name to 127.0.1.1. Kubeflow tells its first pod "localhost".
        is_meant = name == "localhost" or is_loopback(name)
        if not is_meant or "KUBERNETES_SERVICE_HOST" in env:
            address = outward_address()
    elif job.rank == 0 and not interface_of(address):  # a service forwards to this host
        address = address_facing(address) or outward_address()
    return Leader(Endpoint(job.identity(), address, ports), job.rank == 0)


def _await_name(name: str, timeout: float) -> str:
    """Kubernetes gives a pod its name only once the pod runs."""
    deadline = time.monotonic() + timeout
    problem = f"MASTER_ADDR is {name!r}, which does not resolve to an IPv4 address"
    if not (address := resolve(name)):
        print(f"hvdgluon: {problem}. Waiting for it.", file=sys.stderr, flush=True)
    while not address:
        if time.monotonic() + 1 > deadline:
            raise UsageError(f"{problem}. Set it to the host of rank 0.")
        time.sleep(0.5)
        address = resolve(name)
    return address
