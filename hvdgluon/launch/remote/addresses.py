"""The address and interface at which a job's other hosts reach this one."""

import fcntl
import os
import socket
import struct
from collections.abc import Iterator
from contextlib import suppress

from hvdgluon.errors import UsageError
from hvdgluon.launch.cluster import Cluster
from hvdgluon.launch.placement import Host
from hvdgluon.launch.spec import JobSpec

_SIOCGIFADDR = 0x8915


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


def is_own(address: str) -> bool:
    return address in _interface_addresses().values()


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
    addresses = _interface_addresses()
    choices = ", ".join(f"{key} ({address})" for key, address in addresses.items())
    if interface is not None:
        if interface not in addresses:
            raise UsageError(
                f"No interface {interface!r} has an IPv4 address. "
                f"Choose --interface, or DMLC_INTERFACE, from: {choices}."
            )
        return Host(addresses[interface], interface)
    interfaces = {address: key for key, address in addresses.items()}
    saw_loopback = False
    for address in filter(None, _candidates(name, reached_at, towards)):
        if is_loopback(address):
            saw_loopback = True
        elif address in interfaces:
            return Host(address, interfaces[address])
    if saw_loopback:
        return Host()
    raise UsageError(
        f"No interface has the IPv4 address of {name!r}. Choose --interface from: {choices}."
    )


def _candidates(name: str, reached_at: str | None, towards: str | None) -> Iterator[str | None]:
    """A host's own view of its name comes last: Debian maps it to 127.0.1.1."""
    yield reached_at
    connection = os.environ.get("SSH_CONNECTION", "").split()
    if len(connection) == 4:
        yield connection[2]  # also right for an alias in ssh's config, and behind NAT
    yield towards and address_facing(towards)
    yield resolve(name)


def _interface_addresses() -> dict[str, str]:
    addresses = {}
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        for _, name in socket.if_nameindex():
            with suppress(OSError):  # it has no IPv4 address
                reply = fcntl.ioctl(probe, _SIOCGIFADDR, struct.pack("256s", os.fsencode(name)))
                addresses[name] = socket.inet_ntoa(reply[20:24])
    return addresses
