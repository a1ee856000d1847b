"""Every test must leave the processes and the environment as it found them."""

import contextlib
import gc
import os
import secrets
import signal
import sys
import time

import psutil
import pytest
from hypothesis import settings
from slurm import slurm, slurm_on_one_host  # noqa: F401 - fixtures that several files share

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# Commands such as `python`, `hvdgluon` and `horovodrun` are this interpreter's.
os.environ["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), os.environ.get("PATH", "")])

# The tests start hundreds of interpreters, so each should start as fast as it can.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)

# Two tests run at once, and idle OpenMP threads would spin on the cores that the other needs.
os.environ.setdefault("OMP_NUM_THREADS", "1")

# Under a shell's `&`, SIGINT is ignored, and the processes that tests interrupt would inherit that.
if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
    signal.signal(signal.SIGINT, signal.default_int_handler)

# The tests may themselves run under a scheduler, whose job they must neither join nor touch.
_SCHEDULERS = ("SLURM", "SBATCH_", "SALLOC_", "SRUN_", "SQUEUE_", "SCANCEL_", "SINFO_")
_LAUNCHERS = ("OMPI_", "PMI_", "PMIX_", "TORCHELASTIC_", "HVDGLUON_JOINED", "HVDGLUON_ALONE")
_RANKS = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
for _name in list(os.environ):
    if _name.startswith(_SCHEDULERS + _LAUNCHERS) or _name in _RANKS:
        del os.environ[_name]

# Orphans are no longer our descendants, but they still carry this.
_MARK, _THIS_RUN = "HVDGLUON_TEST_RUN", secrets.token_hex(8)
os.environ[_MARK] = _THIS_RUN

# Set by pytest itself, and by importing OpenCV or Gymnasium.
_NOT_OURS = ("PYTEST_", "LD_LIBRARY_PATH", "QT_QPA_", "PYGAME_")
_SECONDS_TO_EXIT = 3


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A file's tests may share jobs, so they go to one worker unless they name another group."""
    for item in items:
        if not item.get_closest_marker("xdist_group"):
            item.add_marker(pytest.mark.xdist_group(item.path.stem))


def _our_new_processes(old_pids):
    if not (new_pids := set(psutil.pids()) - old_pids):
        return set()
    descendants = set(psutil.Process().children(recursive=True))
    found = set()
    for pid in new_pids:
        with contextlib.suppress(psutil.Error, OSError):
            if (process := psutil.Process(pid)).status() == psutil.STATUS_ZOMBIE:
                continue
            ours = process in descendants or process.environ().get(_MARK) == _THIS_RUN
            # multiprocessing keeps one tracker until the interpreter exits.
            if ours and "resource_tracker" not in " ".join(process.cmdline()):
                found.add(process)
    return found


def _end_leaked_processes(old_pids):
    deadline = time.monotonic() + _SECONDS_TO_EXIT
    while (leaked := _our_new_processes(old_pids)) and time.monotonic() < deadline:
        gc.collect()  # a loader's worker pool ends when the loader is collected
        time.sleep(0.05)
    leaks = []
    for process in leaked:
        with contextlib.suppress(psutil.Error):
            leaks.append(f"process {process.pid}: {' '.join(process.cmdline())[:200]}")
            process.kill()
    return leaks


def _restore_environment(before):
    names = before.keys() | os.environ.keys()
    changed = [name for name in sorted(names) if before.get(name) != os.environ.get(name)]
    leaked = [name for name in changed if not name.startswith(_NOT_OURS)]
    for name in leaked:
        os.environ.pop(name, None)
        if name in before:
            os.environ[name] = before[name]
    return [f"environment variable {name}" for name in leaked]


@pytest.fixture(autouse=True)
def _nothing_leaks():
    pids, environment = set(psutil.pids()), dict(os.environ)
    yield
    if leaks := _end_leaked_processes(pids) + _restore_environment(environment):
        pytest.fail("The test left behind:\n" + "\n".join(leaks), pytrace=False)
