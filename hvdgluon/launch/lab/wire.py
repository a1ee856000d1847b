"""A link with delay or loss: two TAP devices, and a thread in `wire.c` between them."""

import ctypes
import fcntl
import os
import struct
import threading
from contextlib import ExitStack
from pathlib import Path

from hvdgluon.errors import UsageError
from hvdgluon.launch.lab.link import Link
from hvdgluon.launch.lab.namespace import Namespace
from hvdgluon.tensors.kernel_build import build, load

_TUNSETIFF, _TUNSETOFFLOAD = 0x400454CA, 0x400454D0
_IFF_TAP, _IFF_NO_PI, _IFF_VNET_HDR = 0x0002, 0x1000, 0x4000
_TUN_F_CSUM, _TUN_F_TSO4 = 0x01, 0x02


def build_wire() -> Path:
    return build(Path(__file__).with_name("wire.c"), ("-x", "c", "-O2"), ["-lm"])


def connect(
    host: tuple[Namespace, str], hub: tuple[Namespace, str], link: Link, opened: ExitStack
) -> None:
    """Each end is a namespace, and its device's name there. Closing `opened` removes the wire."""
    # TCP's batches of packets pass as one frame, unless each packet needs its own chance of loss.
    offloads = _TUN_F_CSUM | (0 if link.loss else _TUN_F_TSO4)
    devices = [_open_tap(*end, offloads, opened) for end in (host, hub)]
    stop, stopper = os.pipe()
    opened.callback(os.close, stop)
    numbers = map(ctypes.c_double, (link.latency, link.jitter, link.loss))
    run_wire = load(build_wire()).run_wire
    thread = threading.Thread(target=run_wire, args=(*devices, stop, *numbers), daemon=True)
    thread.start()
    opened.callback(thread.join)
    opened.callback(os.close, stopper)
    opened.callback(os.write, stopper, b".")  # closing would not do if this process has forked


def _open_tap(namespace: Namespace, name: str, offloads: int, opened: ExitStack) -> int:
    try:
        device = namespace.call(lambda: os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK))
        opened.callback(os.close, device)
        flags = _IFF_TAP | _IFF_NO_PI | _IFF_VNET_HDR
        fcntl.ioctl(device, _TUNSETIFF, struct.pack("16sH22x", name.encode(), flags))
        fcntl.ioctl(device, _TUNSETOFFLOAD, offloads)
    except OSError as error:
        raise UsageError(
            f"--latency, --jitter and --loss need TAP devices, and /dev/net/tun said: "
            f"{error.strerror}. Load the kernel module tun. Start a container with "
            "`--device /dev/net/tun`."
        ) from error
    return device
