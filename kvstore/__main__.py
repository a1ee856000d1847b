"""`python -m kvstore`: a server or the scheduler, as DMLC_ROLE says."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from kvstore.commands import SECRET_VARIABLE, job_secret


@contextmanager
def _without_stderr() -> Iterator[None]:
    kept = os.dup(2)
    with open(os.devnull, "w") as nowhere:
        os.dup2(nowhere.fileno(), 2)
    try:
        yield
    finally:
        os.dup2(kept, 2)
        os.close(kept)


def main() -> None:
    # With the role set, importing MXNet would start a stock server and never return.
    role = os.environ.pop("DMLC_ROLE", None)
    secret = job_secret()
    if role != "scheduler" and (role != "server" or secret is None):
        sys.exit(
            "A launcher starts this program, with DMLC_ROLE set to scheduler, or to server with "
            f"the job's secret in {SECRET_VARIABLE}."
        )
    # A server waits for each operation anyway, so the threaded engine only adds hand-offs.
    os.environ["MXNET_ENGINE_TYPE"] = "NaiveEngine"
    import mxnet as mx

    from kvstore.server import Server

    with _without_stderr():  # the engine announces that choice
        mx.nd.waitall()
    os.environ["DMLC_ROLE"] = role
    # The scheduler runs the same loop, and is sent no commands.
    Server(mx.kv.create("dist"), secret or b"").run()


if __name__ == "__main__":
    main()
