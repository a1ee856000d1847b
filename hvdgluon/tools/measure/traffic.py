"""The bytes that this process has moved over TCP, by the kernel's count.

Unlike a trainer's own counters, they exist for the stock trainers too, and tell the servers apart.
"""

import fcntl
import os
import socket
import stat
import struct
import termios
from collections import Counter
from contextlib import suppress

# tcpi_bytes_acked and tcpi_bytes_received, in Linux's struct tcp_info.
_TCP_INFO = struct.Struct("120xQQ")


def read_traffic() -> tuple[Counter[str], Counter[str]]:
    """Bytes sent to each peer and received from it, on the connections that are open now."""
    sent: Counter[str] = Counter()
    received: Counter[str] = Counter()
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with suppress(OSError, struct.error):  # closed since, not connected, or not TCP
            if not stat.S_ISSOCK(os.fstat(descriptor).st_mode):
                continue
            with socket.fromfd(descriptor, socket.AF_INET, socket.SOCK_STREAM) as copy:
                info = copy.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
                acknowledged, arrived = _TCP_INFO.unpack(info)
                (queued,) = struct.unpack("i", fcntl.ioctl(copy, termios.TIOCOUTQ, bytes(4)))
                peer = "{}:{}".format(*copy.getpeername())
            sent[peer] += acknowledged + queued
            received[peer] += arrived
    return sent, received
