"""This host's IPv4 addresses, and the one that the user has asked for."""

import os
import socket
from ipaddress import IPv4Interface

import psutil

from hvdgluon.errors import UsageError
from hvdgluon.launch.placement import LOOPBACK
from hvdgluon.launch.remote.addresses import is_loopback

INTERFACE_VARIABLES = ("HOROVOD_GLOO_IFACE", "DMLC_INTERFACE")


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
    """That of the interface which the user has named, if any."""
    for variable in INTERFACE_VARIABLES:
        if wanted := os.environ.get(variable, "").strip():
            addresses = own_addresses()
            for address, name in addresses.items():
                if name == wanted:
                    return address
            choices = ", ".join(f"{name} ({address.ip})" for address, name in addresses.items())
            raise UsageError(
                f"{variable} is {wanted!r}, but no such interface has an IPv4 address on "
                f"{socket.gethostname()}. Choose from: {choices}."
            )
    return None


def outward_address() -> str:
    """For a host that knows nothing of its peers: the requested address, or else its first."""
    others = (address for address in own_addresses() if not address.is_loopback)
    chosen = requested_address() or next(others, None)
    return str(chosen.ip) if chosen else LOOPBACK
