"""What each worker runs in place of the user's command: the same program, watched."""

import sys
import traceback
from typing import TYPE_CHECKING

from hvdgluon.drop_in.replacements import DropIn
from hvdgluon.drop_in.runner import Program
from hvdgluon.hooks import when_imported
from hvdgluon.launch.exits import exit_now
from hvdgluon.tools.measure.script.protocol import Enough, Orders, Reporter

if TYPE_CHECKING:
    from hvdgluon.tools.measure.script.watcher import Watcher


class _WatchedDropIn(DropIn):
    def __init__(self, orders: Orders) -> None:
        super().__init__()
        self._orders = orders

    def trainer_for_one_process(self) -> type | None:
        from hvdgluon.drop_in.trainers import DropInHorovodTrainer

        return DropInHorovodTrainer if self._orders.replaces == "all" else None

    def before_local_update(self) -> None:
        if self._orders.contender.workers > 1:
            super().before_local_update()


def main() -> None:
    orders, reporter = Orders.from_env(), Reporter()
    drop_in = _WatchedDropIn(orders)
    watchers: list[Watcher] = []

    def start_watching() -> None:
        from hvdgluon.tools.measure.check.observer import Observer
        from hvdgluon.tools.measure.script.stopwatch import Stopwatch

        watchers.append(
            (Stopwatch if orders.task == "time" else Observer)(orders, reporter, drop_in)
        )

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
