"""One exchange over Open MPI's own library. mpirun's variables do not say where the ranks are."""

import ctypes
import json
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

from hvdgluon.errors import JobError

_LIBRARY = "libmpi.so.40"  # Open MPI 3, 4 and 5


def allgather(value: Any, size: int) -> list[Any]:
    """Every rank's JSON value. Any failure inside MPI ends the job."""
    mpi = _load()
    world, byte = (
        ctypes.byref(ctypes.c_char.in_dll(mpi, f"ompi_mpi_{name}"))
        for name in ("comm_world", "byte")
    )
    started, finished, count = ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
    mpi.MPI_Initialized(ctypes.byref(started))
    mpi.MPI_Finalized(ctypes.byref(finished))
    if finished.value:
        raise JobError("The script has already finalized MPI. Call hvdgluon.init() before that.")
    if not started.value:
        mpi.MPI_Init(None, None)
    mpi.MPI_Comm_size(world, ctypes.byref(count))
    if count.value != size:
        raise JobError(
            f"mpirun has started {size} processes, but {_LIBRARY} knows of {count.value}. "
            "Put the lib folder of the same Open MPI on LD_LIBRARY_PATH."
        )

    def gather(own: bytes) -> list[bytes]:
        length = len(own)
        received = ctypes.create_string_buffer(length * size)
        mpi.MPI_Allgather(own, length, byte, received, length, byte, world)
        return [received.raw[rank * length : (rank + 1) * length] for rank in range(size)]

    text = json.dumps(value).encode()
    longest = max(map(int, gather(b"%12d" % len(text))))
    values = [json.loads(part) for part in gather(text.ljust(longest))]
    if not started.value:
        mpi.MPI_Finalize()  # a data loader forks, which a running MPI may not survive
    return values


def _load() -> ctypes.CDLL:
    """The library beside mpirun comes first: a machine may have several."""
    mpirun = shutil.which("mpirun")
    beside = [str(Path(mpirun).resolve().parent.parent / "lib" / _LIBRARY)] if mpirun else []
    for path in [*beside, _LIBRARY]:
        with suppress(OSError):
            return ctypes.CDLL(path, ctypes.RTLD_GLOBAL)  # its plug-ins need its symbols
    raise JobError(
        f"mpirun has started this process, but Open MPI's {_LIBRARY} cannot be loaded. Put its "
        "folder on LD_LIBRARY_PATH (mpirun -x LD_LIBRARY_PATH), or start with `hvdgluon run`."
    )
