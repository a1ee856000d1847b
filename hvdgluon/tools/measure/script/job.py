"""Running a watched script as a job."""

import os
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path

from hvdgluon.errors import UsageError
from hvdgluon.launch.cluster import Cluster
from hvdgluon.launch.keeper import SCRATCH_VARIABLE
from hvdgluon.launch.python_command import split_command, under_module
from hvdgluon.launch.trace.timeline import Trace
from hvdgluon.tools.measure.connection import Message
from hvdgluon.tools.measure.live_job import LiveJob
from hvdgluon.tools.measure.script.protocol import FOLDER_VARIABLE, Orders

NEVER_TRAINS = (
    "The script ended without an update by a trainer or a Module. "
    "Pass it the arguments that make it train."
)


def check_command(command: Sequence[str], cluster: Cluster | None) -> None:
    script = split_command(command)[1][0]
    if not cluster and not script.startswith("-") and not os.path.exists(script):
        raise UsageError(f"There is no script {script}. Check the path.")


class ScriptJob(LiveJob):
    """`scratch` is a `scratch_folder`. The script's writes go there, and its downloads stay."""

    def __init__(
        self,
        command: Sequence[str],
        orders: Orders,
        scratch: Path,
        env: Mapping[str, str],
        cluster: Cluster | None,
        timeout: float | None,
        trace: Trace | None = None,
    ) -> None:
        self.first_order: Message = asdict(orders)
        self._folder = Path(tempfile.mkdtemp(prefix="", dir=scratch))
        # The ranks of a stock script read each other's files.
        own = "{rank}" if orders.replaces == "all" else "all"
        env = {
            **env,
            FOLDER_VARIABLE: f"{self._folder.name}/{own}",
            SCRATCH_VARIABLE: scratch.name,
            "PYTHONDONTWRITEBYTECODE": "1",  # the servers import its modules, and write for real
        }
        super().__init__(
            orders.contender,
            under_module(command, __package__ or ""),
            timeout,
            env=env,
            cluster=cluster,
            trace=trace,
            separate_hosts=orders.task == "check",
        )

    def close(self) -> None:
        super().close()
        shutil.rmtree(self._folder, ignore_errors=True)
