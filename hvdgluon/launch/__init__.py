"""Starting and supervising jobs. Nothing here imports MXNet.

A `JobSpec` is placed (`placement`), each place becomes a process description (`processes`), and
the `supervisor` runs those until all workers finish or something fails. With a link, the
processes run on the hosts of a `lab`; with a `Cluster`, on `remote` hosts.
"""

from hvdgluon.launch.attempts import run_job
from hvdgluon.launch.failures import JobStoppedError, JobTimeoutError, ProcessFailedError
from hvdgluon.launch.spec import JobSpec

__all__ = ["JobSpec", "JobStoppedError", "JobTimeoutError", "ProcessFailedError", "run_job"]
