"""How each engine's processes find each other, and how to tell that one never will."""

import secrets
import socket
import socketserver
import threading
from collections.abc import Sequence
from contextlib import suppress

from hvdgluon.errors import UsageError
from hvdgluon.launch.placement import Slot
from hvdgluon.launch.spec import JobSpec


class Rendezvous:
    """The meeting point of one job. This base serves a lone process, which meets nobody."""

    # How long `abandoned_by` must keep naming a slot before it is believed.
    patience_seconds = 0.0

    def variables(self, slot: Slot) -> dict[str, str]:
        """The environment that makes a process join the job in this slot."""
        return {}

    def abandoned_by(self, finished: Sequence[Slot], running: Sequence[Slot]) -> Slot | None:
        """The first of the slots that exited with 0 for which a running worker still waits."""
        return None

    def close(self) -> None:
        """Give the port back."""


def open_rendezvous(spec: JobSpec, address: str) -> Rendezvous:
    """It lives in the network namespace of the calling thread, whichever thread uses it later."""
    try:
        if spec.backend == "horovod":
            return _GlooRendezvous(spec, address)
        if spec.backend == "kvstore":
            return _SchedulerRendezvous(spec, address)
    except OSError as error:
        if spec.port is None:
            raise
        raise UsageError(
            f"Cannot listen on port {spec.port} of {address}: {error.strerror}. "
            "Choose another --port, or leave it out to get a free one."
        ) from None
    return Rendezvous()


class _GlooRendezvous(Rendezvous):
    """Horovod's own HTTP store, bound to one address: `horovodrun` binds it to all of them."""

    def __init__(self, spec: JobSpec, address: str) -> None:
        try:
            from horovod.runner.http.http_server import RendezvousHandler, RendezvousHTTPServer
        except ImportError as error:
            raise UsageError(
                f"Horovod is not installed ({error}). Run `hvdgluon setup` to build it, "
                "or use the kvstore backend."
            ) from error

        joined: set[str] = set()

        class Handler(RendezvousHandler):
            def do_PUT(self) -> None:
                scope, _, key = self.path.lstrip("/").partition("/")
                if scope == "global":  # a rank's first act is to publish its address here
                    joined.add(key)
                super().do_PUT()

            def do_HEAD(self) -> None:
                self.send_status_code(405)  # the inherited one describes the user's files

        class Server(RendezvousHTTPServer):
            daemon_threads = True
            request_queue_size = socket.SOMAXCONN

            def server_bind(self) -> None:
                socketserver.TCPServer.server_bind(self)  # HTTPServer's also waits for DNS

            def handle_error(self, request: object, client_address: object) -> None:
                """A rank that dies in mid-request is reported by the supervisor."""

        self._joined = joined
        self._secret = secrets.token_hex(32)
        self._size = spec.workers
        self._server = Server((address, spec.port or 0), Handler, verbose=False)
        self._thread = threading.Thread(target=self._server.serve_forever, args=[0.05], daemon=True)
        self._thread.start()

    def variables(self, slot: Slot) -> dict[str, str]:
        address, port = self._server.server_address
        return {
            "HOROVOD_CONTROLLER": "gloo",
            "HOROVOD_CPU_OPERATIONS": "gloo",
            "HOROVOD_GLOO_RENDEZVOUS_ADDR": address,
            "HOROVOD_GLOO_RENDEZVOUS_PORT": str(port),
            "HOROVOD_GLOO_IFACE": slot.host.interface,
            "HOROVOD_HOSTNAME": slot.host.label or slot.host.address,
            "HOROVOD_RANK": str(slot.rank),
            "HOROVOD_SIZE": str(self._size),
            "HOROVOD_LOCAL_RANK": str(slot.local_rank),
            "HOROVOD_LOCAL_SIZE": str(slot.local_size),
            "HOROVOD_CROSS_RANK": str(slot.cross_rank),
            "HOROVOD_CROSS_SIZE": str(slot.cross_size),
            "NCCL_SOCKET_IFNAME": slot.host.interface,
            "KVSTORE_SECRET": self._secret,  # signs the objects that ranks send each other
        }

    def abandoned_by(self, finished: Sequence[Slot], running: Sequence[Slot]) -> Slot | None:
        # Once a rank has joined, Horovod itself fails the peers that wait for it in vain.
        if any(str(slot.rank) in self._joined for slot in running):
            return next((slot for slot in finished if str(slot.rank) not in self._joined), None)
        return None

    def close(self) -> None:
        self._server.shutdown()
        self._thread.join()
        self._server.server_close()


class _SchedulerRendezvous(Rendezvous):
    """The port of ps-lite's scheduler, and the secret that signs commands to our servers."""

    # Nodes leave the final barrier together, but take a moment to hang up.
    patience_seconds = 4.0

    def __init__(self, spec: JobSpec, address: str) -> None:
        self._spec = spec
        self._secret = secrets.token_hex(32)
        # Bound but not listening: no other job is given the port, yet the scheduler can bind it.
        self._reservation = socket.socket()
        self._reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            self._reservation.bind((address, spec.port or 0))
        except OSError:
            self._reservation.close()
            raise
        self._address, self._port = self._reservation.getsockname()
        # Opened now, because the file keeps showing the namespace in which it was opened.
        self._tcp_table = open("/proc/thread-self/net/tcp", "rb", buffering=0)  # noqa: SIM115

    def variables(self, slot: Slot) -> dict[str, str]:
        variables = {
            "DMLC_ROLE": slot.role,
            "DMLC_PS_ROOT_URI": self._address,
            "DMLC_PS_ROOT_PORT": str(self._port),
            "DMLC_NUM_WORKER": str(self._spec.workers),
            "DMLC_NUM_SERVER": str(self._spec.server_count),
            "DMLC_NODE_HOST": slot.host.address,
        }
        if slot.role != "scheduler" and not self._spec.stock_servers:
            variables["KVSTORE_SECRET"] = self._secret
        if slot.role == "worker" and self._spec.workers > 1:
            # Horovod's init() would make each worker a job of one. This makes it fail instead.
            variables["HOROVOD_CONTROLLER"] = "none-in-a-kvstore-job"
        return variables

    def abandoned_by(self, finished: Sequence[Slot], running: Sequence[Slot]) -> Slot | None:
        scheduler = next((slot for slot in finished if slot.role == "scheduler"), None)
        if scheduler:  # a worker that joins now would try again for ever, unseen
            with suppress(OSError):  # another job has been given the same --port
                self._reservation.listen()
        # Each node keeps one connection to the scheduler from joining until the final barrier,
        # which none passes alone. Any beyond the servers' is a worker that cannot finish now.
        servers = sum(slot.role == "server" for slot in running)
        if finished and self._count_connections() > servers:
            return scheduler or finished[0]
        return None

    def close(self) -> None:
        self._reservation.close()
        self._tcp_table.close()

    def _count_connections(self) -> int:
        established = "01"
        self._tcp_table.seek(0)
        rows = map(str.split, self._tcp_table.readall().decode().splitlines()[1:])
        return sum(row[1].endswith(f":{self._port:04X}") and row[3] == established for row in rows)
