"""The lab's wiring: each host has one link to a bridge in the hub, and no route leads out."""

from contextlib import ExitStack, closing, suppress
from pathlib import Path

from hvdgluon.errors import UsageError
from hvdgluon.launch.lab import wire
from hvdgluon.launch.lab.link import Link
from hvdgluon.launch.lab.namespace import Namespace
from hvdgluon.launch.placement import Host

_SUBNET = "198.18.0"  # set aside for benchmarks by RFC 2544
_HUB_NUMBER = 254
_INTERFACE = "eth0"  # in the hub, the bridge

_UNSHAPED, _SHAPED = Link(), Link(bandwidth=1e9)

_FRAME_BYTES = 1514
# A burst passes at no cost, so it flatters small messages. But with too small a one, each late
# timer loses link time for good.
_BURST_SECONDS = 0.001
_SMALLEST_BURST_BYTES = 2 * _FRAME_BYTES
# TCP hands its packets down in batches. The queue takes one apart if it exceeds the burst, and each
# packet then crosses the cores alone: work that a real network card would do.
_SMALLEST_BATCH_BYTES, _USUAL_BATCH_BYTES = 1 << 14, 1 << 16
# Where senders meet, a short queue drops whole windows, and TCP then waits 200 ms to resend.
_QUEUE_SECONDS = 0.1
_SMALLEST_QUEUE_BYTES = 4 << 20
_LARGEST_QUEUE_BYTES = 1 << 30
_LARGEST_WINDOW_BYTES = 1 << 28


class Lab:
    """A private network of `hosts`, and the `hub` that joins them. Call `close` when done.

    `namespaces` maps the address of each host, and of the hub, to its namespace.
    """

    def __init__(self, host_count: int, link: Link = _UNSHAPED) -> None:
        if host_count >= _HUB_NUMBER:
            raise UsageError(
                f"The network lab holds at most {_HUB_NUMBER - 1} hosts, not {host_count}. "
                "Use fewer workers or servers."
            )
        self.hub = _host(_HUB_NUMBER)
        self.hosts = [_host(number) for number in range(1, host_count + 1)]
        with ExitStack() as opened:
            self.namespaces = {
                host.address: opened.enter_context(closing(Namespace()))
                for host in (self.hub, *self.hosts)
            }
            self._connect(link, opened)
            if link.bandwidth is not None:
                self._shape(link.bandwidth)
            self._opened = opened.pop_all()

    def close(self) -> None:
        self._opened.close()

    def _connect(self, link: Link, opened: ExitStack) -> None:
        hub = self.namespaces[self.hub.address]
        hosts = [self.namespaces[host.address] for host in self.hosts]
        commands = [f"link add {_INTERFACE} type bridge"]
        for port, host in enumerate(hosts):
            if link.latency or link.loss:
                wire.connect((host, _INTERFACE), (hub, f"port{port}"), link, opened)
            else:
                commands.append(
                    f"link add port{port} type veth peer name {_INTERFACE} "
                    f"netns /proc/self/fd/{host.descriptor}"
                )
            commands.append(f"link set port{port} master {_INTERFACE} up")
        hub.configure("ip", commands, pass_fds=[host.descriptor for host in hosts])
        for address, namespace in self.namespaces.items():
            namespace.configure("ip", self._host_commands(address))
            if link.latency:
                namespace.call(_allow_large_windows)

    def _host_commands(self, address: str) -> list[str]:
        return [
            "link set lo up",
            f"link set {_INTERFACE} address {_hardware_address(address)} up",
            f"address add {address}/24 dev {_INTERFACE}",
            # All namespaces share one limit on learned neighbours, which 32 hosts would reach.
            *(
                f"neighbour add {peer} lladdr {_hardware_address(peer)} dev {_INTERFACE}"
                for peer in self.namespaces
                if peer != address
            ),
        ]

    def _shape(self, bandwidth: float) -> None:
        """A queue limits only what leaves by it, so each link needs one at both ends."""
        rate = bandwidth / 8
        burst = max(rate * _BURST_SECONDS, _SMALLEST_BURST_BYTES)
        queue = min(max(rate * _QUEUE_SECONDS, _SMALLEST_QUEUE_BYTES), _LARGEST_QUEUE_BYTES)
        bucket = f"root tbf rate {bandwidth:.0f}bit burst {burst:.0f} limit {queue:.0f}"
        ports = [f"qdisc add dev port{port} {bucket}" for port in range(len(self.hosts))]
        self.namespaces[self.hub.address].configure("tc", ports)
        for host in self.hosts:
            namespace = self.namespaces[host.address]
            namespace.configure("tc", [f"qdisc add dev {_INTERFACE} {bucket}"])
            if _SMALLEST_BATCH_BYTES <= (batch := int(0.9 * burst)) < _USUAL_BATCH_BYTES:
                namespace.configure("ip", [f"link set dev {_INTERFACE} gso_max_size {batch}"])


def check_available(link: Link = _SHAPED) -> None:
    """Raise a `UsageError` that says what is missing, unless such a lab can be built here."""
    Lab(1, link).close()


def _allow_large_windows() -> None:
    """As on hosts that are set up for long links. A container may keep these files read-only."""
    for name in ("tcp_rmem", "tcp_wmem"):
        with suppress(OSError):
            setting = Path("/proc/sys/net/ipv4", name)
            least, usual, _ = setting.read_text().split()
            setting.write_text(f"{least} {usual} {_LARGEST_WINDOW_BYTES}")


def _host(number: int) -> Host:
    return Host(f"{_SUBNET}.{number}", _INTERFACE)


def _hardware_address(address: str) -> str:
    locally_assigned = "02:00"
    return ":".join([locally_assigned, *(f"{int(part):02x}" for part in address.split("."))])
