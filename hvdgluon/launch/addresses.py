"""The address and interface at which a job's other hosts reach this one."""

import os
import socket
from collections.abc import Iterator
from contextlib import suppress
from ipaddress import IPv4Interface

import psutil

from hvdgluon.errors import UsageError
from hvdgluon.launch.cluster import Cluster
from hvdgluon.launch.placement import LOOPBACK, Host
from hvdgluon.launch.spec import JobSpec

_INTERFACE_VARIABLES = ("HOROVOD_GLOO_IFACE", "DMLC_INTERFACE")


def is_loopback(address: str) -> bool:
    return address.startswith("127.")


def resolve(name: str) -> str | None:
    try:
        return socket.gethostbyname(name)
    except (OSError, UnicodeError):
        return None


def address_facing(peer: str) -> str | None:
    """The address from which the kernel would reach `peer`. No packet is sent."""
    with suppress(OSError), socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((peer, 1))
        return str(probe.getsockname()[0])
    return None


def own_addresses() -> dict[IPv4Interface, str]:
    """Each address with its subnet, and the name of its interface. Interfaces that are up lead."""
    stats = psutil.net_if_stats()
    interfaces = psutil.net_if_addrs()
    return {
        IPv4Interface(f"{entry.address}/{entry.netmask}"): name
        for name in sorted(interfaces, key=lambda name: name not in stats or not stats[name].isup)
        for entry in interfaces[name]
        if entry.family == socket.AF_INET
    }


def interface_of(address: str) -> str | None:
    own = LOOPBACK if is_loopback(address) else address
    return next((name for mine, name in own_addresses().items() if str(mine.ip) == own), None)


def requested_address() -> IPv4Interface | None:
    """That of the interface which the environment names, if any."""
    for variable in _INTERFACE_VARIABLES:
        if interface := os.environ.get(variable, "").strip():
            return _address_of(interface, variable)
    return None


def outward_address() -> str:
    """For a host that knows nothing of its peers: the requested address, or else its first."""
    others = (address for address in own_addresses() if not address.is_loopback)
    chosen = requested_address() or next(others, None)
    return str(chosen.ip) if chosen else LOOPBACK


def chosen_interface(spec: JobSpec, cluster: Cluster) -> str | None:
    """By --interface, or else by MXNet's variable, wherever the user has set it."""
    env = {**os.environ, **spec.env, **spec.server_env, **spec.worker_env}
    return cluster.interface or env.get("DMLC_INTERFACE") or None


def find_this_host(
    name: str, reached_at: str | None, interface: str | None, towards: str | None
) -> Host:
    """`reached_at` is what `name` means to the launcher, and `towards` another host's address.

    The result may be loopback.
    """
    if interface is not None:
        return Host(str(_address_of(interface, "--interface, or DMLC_INTERFACE,").ip), interface)
    saw_loopback = False
    for address in filter(None, _candidates(name, reached_at, towards)):
        if is_loopback(address):
            saw_loopback = True
        elif found := interface_of(address):
            return Host(address, found)
    if saw_loopback:
        return Host()
    raise UsageError(
        f"No interface has the IPv4 address of {name!r}. Choose --interface from: {_choices()}."
    )


def _candidates(name: str, reached_at: str | None, towards: str | None) -> Iterator[str | None]:
    """A host's own view of its name comes last: Debian maps it to 127.0.1.1."""
    yield reached_at
    connection = os.environ.get("SSH_CONNECTION", "").split()
    if len(connection) == 4:
        yield connection[2]  # also right for an alias in ssh's config, and behind NAT
    yield towards and address_facing(towards)
    yield resolve(name)


def _address_of(interface: str, setting: str) -> IPv4Interface:
    for address, name in own_addresses().items():
        if name == interface:
            return address
    raise UsageError(
        f"No interface {interface!r} has an IPv4 address on {socket.gethostname()}. "
        f"Choose {setting} from: {_choices()}."
    )


def _choices() -> str:
    return ", ".join(f"{name} ({address.ip})" for address, name in own_addresses().items())
