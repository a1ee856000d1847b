"""Measure the lab's links: the round trip, and the rate that one TCP connection reaches."""

import argparse
import socket
import statistics
import threading
import time
from contextlib import closing, suppress

from hvdgluon.launch.lab.link import Link
from hvdgluon.launch.lab.network import Lab
from hvdgluon.tools.planner.model import TCP_EFFICIENCY

PINGS, CHUNK = 15, bytes(1 << 16)
SLOW_START_ROUND_TRIPS, TIMED_SECONDS = 16, 2


def measure(link: Link) -> tuple[float, float]:
    """Seconds, and bits a second."""
    with closing(Lab(2, link)) as lab:
        first, second = (lab.namespaces[host.address] for host in lab.hosts)
        with second.call(lambda: socket.create_server((lab.hosts[1].address, 0))) as listener:
            sender = first.call(lambda: socket.create_connection(listener.getsockname()))
            receiver = listener.accept()[0]
        with sender, receiver:
            trips = [round_trip(sender, receiver) for _ in range(PINGS)]
            return statistics.median(trips), rate(sender, receiver, statistics.median(trips))


def round_trip(sender: socket.socket, receiver: socket.socket) -> float:
    began = time.perf_counter()
    sender.send(b".")
    receiver.send(receiver.recv(1))
    sender.recv(1)
    return time.perf_counter() - began


def rate(sender: socket.socket, receiver: socket.socket, trip: float) -> float:
    def send() -> None:
        with suppress(OSError):
            while True:
                sender.sendall(CHUNK)

    def receive(seconds: float) -> float:
        began, count = time.perf_counter(), 0
        while time.perf_counter() < began + seconds:
            count += len(receiver.recv(1 << 20))
        return 8 * count / (time.perf_counter() - began)

    (thread := threading.Thread(target=send)).start()
    receive(0.2 + SLOW_START_ROUND_TRIPS * trip)
    found = receive(TIMED_SECONDS)
    sender.shutdown(socket.SHUT_RDWR)
    thread.join()
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bandwidths", nargs="+", default=["100Mbit", "1Gbit"])
    parser.add_argument("--latencies", nargs="+", default=["1ms", "2ms", "20ms", "100ms", "200ms"])
    args = parser.parse_args()
    print("| Link | Round trip over twice the latency | Rate over TCP's share |\n|---|---|---|")
    for bandwidth in args.bandwidths:
        for latency in args.latencies:
            link = Link.read(bandwidth=bandwidth, latency=latency)
            trip, bits = measure(link)
            ratios = trip / (2 * link.latency), bits / (TCP_EFFICIENCY * link.bandwidth)
            print(f"| {bandwidth}, {latency} | {ratios[0]:.3f} | {ratios[1]:.3f} |", flush=True)


if __name__ == "__main__":
    main()
