"""`python -m kvstore`: a server or the scheduler, as DMLC_ROLE says."""

import ctypes
import importlib.util
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from kvstore.commands import SECRET_VARIABLE, job_secret

# MXNet imports these if it can, which takes half of its start-up and serves no server.
_OPTIONAL_IMPORTS = ("cv2", "scipy", "sklearn")


def main() -> None:
    role, secret = os.environ.get("DMLC_ROLE"), job_secret()
    if role == "scheduler":
        _run_scheduler()
    elif role == "server" and secret is not None:
        _run_server(secret)
    else:
        sys.exit(
            "A launcher starts this program, with DMLC_ROLE set to scheduler, or to server with "
            f"the job's secret in {SECRET_VARIABLE}."
        )


def _run_scheduler() -> None:
    """It is all C++, so it does without MXNet's Python package and starts seconds sooner."""
    package = importlib.util.find_spec("mxnet")
    assert package is not None and package.origin is not None
    library = ctypes.CDLL(str(Path(package.origin).with_name("libmxnet.so")))
    library.MXGetLastError.restype = ctypes.c_char_p
    store = ctypes.c_void_p()
    if library.MXKVStoreCreate(b"dist", ctypes.byref(store)) or library.MXKVStoreRunServer(
        store, None, None
    ):
        sys.exit(library.MXGetLastError().decode())


def _run_server(secret: bytes) -> None:
    # A server waits for each operation anyway, so the threaded engine only adds hand-offs.
    os.environ["MXNET_ENGINE_TYPE"] = "NaiveEngine"
    # With the role set, importing MXNet would start a stock server and never return.
    del os.environ["DMLC_ROLE"]
    sys.modules.update(dict.fromkeys(_OPTIONAL_IMPORTS))  # type: ignore[arg-type]
    import mxnet as mx

    from kvstore.server import Server

    for name in _OPTIONAL_IMPORTS:
        del sys.modules[name]
    with _without_stderr():  # the engine announces its kind
        mx.nd.waitall()
    os.environ["DMLC_ROLE"] = "server"
    Server(mx.kv.create("dist"), secret).run()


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


if __name__ == "__main__":
    main()
