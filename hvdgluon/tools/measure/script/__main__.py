"""What each worker runs in place of the user's command: the same program, watched."""

import os
import sys
import traceback
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hvdgluon.drop_in.private import overlay
from hvdgluon.drop_in.private.downloads import Downloads
from hvdgluon.drop_in.replacements import DropIn
from hvdgluon.drop_in.runner import Program
from hvdgluon.drop_in.single.generators import EqualGenerators
from hvdgluon.drop_in.single.start import SingleProcess
from hvdgluon.hooks import when_imported
from hvdgluon.launch.exits import exit_now
from hvdgluon.launch.keeper import SCRATCH_VARIABLE
from hvdgluon.tools.measure.script.protocol import ORDERS_VARIABLE, Enough, Orders, Reporter

if TYPE_CHECKING:
    from hvdgluon.tools.measure.script.watcher import Watcher

_SEED = "check"


def main() -> None:
    orders, rank = Orders.from_env(), int(os.environ["HVDGLUON_RANK"])
    # The ranks of a stock script read each other's files.
    overlay.enter(f"{orders.run}/{rank if orders.replaces == 'all' else 'all'}")
    del os.environ[ORDERS_VARIABLE]
    reporter, single = Reporter(), None
    if orders.replaces == "all" and orders.contender.workers > 1:
        single = SingleProcess(rank, _SEED)
    elif orders.replaces == "all":
        EqualGenerators(_SEED)
    drop_in = DropIn(single)
    watchers: list[Watcher] = []
    folder = Path(os.environ[SCRATCH_VARIABLE]) / "downloads"
    Downloads(folder, lambda: not any(watcher.updates for watcher in watchers))

    def start_watching() -> None:
        from hvdgluon.tools.measure.check.observer import Observer
        from hvdgluon.tools.measure.check.weight_reader import WeightReader
        from hvdgluon.tools.measure.script.stopwatch import Stopwatch

        kinds: Any = {"time": Stopwatch, "check": Observer, "weights": WeightReader}
        watchers.append(kinds[orders.task](orders, reporter, drop_in))

    program = Program(sys.argv[1:])
    if orders.replaces != "nothing":
        drop_in.install()
    when_imported("mxnet", start_watching)
    try:
        program.run()
    except Enough:
        return
    except BaseException as error:
        for watcher in watchers:
            watcher.describe()
        exit_now(_show(error))  # a stock kvstore would wait for the other ranks
    for watcher in watchers:
        watcher.script_has_ended()
    if not watchers:
        reporter.send("end", problem="The script ended without importing MXNet.", early=True)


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
