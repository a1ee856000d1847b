"""What each worker runs in place of the user's command: the same program, watched."""

import os
import sys
import traceback
from pathlib import Path
from typing import Any

import msgspec

from hvdgluon.drop_in.private import overlay
from hvdgluon.drop_in.private.downloads import Downloads
from hvdgluon.drop_in.replacements import DropIn
from hvdgluon.drop_in.runner import Program
from hvdgluon.drop_in.single.generators import EqualGenerators
from hvdgluon.drop_in.single.start import SingleProcess
from hvdgluon.hooks import when_imported
from hvdgluon.launch.exits import exit_now
from hvdgluon.launch.keeper import SCRATCH_VARIABLE
from hvdgluon.storage.atomic import replacing
from hvdgluon.tools.measure.connection import Connection
from hvdgluon.tools.measure.script.protocol import FOLDER_VARIABLE, Orders

_SEED, _HOROVOD = "check", "horovod.mxnet"


def main() -> None:
    overlay.enter(os.environ[FOLDER_VARIABLE].format(rank=os.environ["HVDGLUON_RANK"]))
    connection = Connection()
    orders = msgspec.convert(connection.receive(), Orders)
    for path, text in orders.files.items():
        with replacing(Path(path).resolve()) as copy:
            copy.write_bytes(text.encode("latin-1"))
    single = None
    if orders.replaces == "all" and orders.contender.workers > 1:
        single = SingleProcess(connection.rank, _SEED)
    elif orders.replaces == "all":
        EqualGenerators(_SEED)
    elif orders.task == "check":
        # So that a script always gets the same verdict. MXNet's own default seed is a constant.
        EqualGenerators(f"{_SEED} {connection.rank}", seeds_mxnet=False)
        _start_with_own_gpu(connection.rank)
    drop_in = DropIn(single)
    watchers: list[Any] = []
    folder = Path(os.environ[SCRATCH_VARIABLE]) / "downloads"
    Downloads(folder, lambda: not any(watcher.updates for watcher in watchers))

    def start_watching() -> None:
        from hvdgluon.tools.measure.check.observer import Observer
        from hvdgluon.tools.measure.check.weight_reader import WeightReader
        from hvdgluon.tools.measure.script.stopwatch import Stopwatch

        kinds: Any = {"time": Stopwatch, "check": Observer, "weights": WeightReader}
        watchers.append(kinds[orders.task](orders, connection, drop_in))

    program = Program(sys.argv[1:])
    if orders.replaces != "nothing":
        drop_in.install()
    when_imported("mxnet", start_watching)
    if orders.task == "check" and orders.contender.name == "stock-horovod":
        when_imported(_HOROVOD, lambda: watchers[0].collectives.follow_horovod(_HOROVOD))
    try:
        program.run()
    except BaseException as error:
        for watcher in watchers:
            watcher.describe()
        exit_now(_show(error))  # a stock kvstore would wait for the other ranks
    for watcher in watchers:
        watcher.describe()
    connection.tell("end", updates=sum(watcher.updates for watcher in watchers))
    while True:  # an exit would take the engine from the other ranks
        for watcher in watchers:
            watcher.end_turn()
        if not watchers:
            connection.answer()
        connection.receive()


def _start_with_own_gpu(rank: int) -> None:
    """Every rank of a check has the local rank 0, so all would choose the first GPU."""
    every = ",".join(str(n) for n, _ in enumerate(Path("/dev").glob("nvidia[0-9]*")))
    gpus = os.environ.get("CUDA_VISIBLE_DEVICES", every).split(",")
    if rank and len(gpus) > 1:
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(gpus[rank:] + gpus[:rank])


def _show(error: BaseException) -> int:
    """Print what Python would, and return the exit status."""
    if not isinstance(error, SystemExit):
        traceback.print_exc()
    elif isinstance(error.code, int):
        return error.code
    else:
        print(error.code, file=sys.stderr)
    return 1


if __name__ == "__main__":
    main()
