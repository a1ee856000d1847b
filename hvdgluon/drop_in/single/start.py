"""A rank's start and end, under a script that may turn out to be for a single process.

Nothing tells that beforehand. So every rank but the first starts silent and writes privately. If
the script then starts an engine, those ranks start again in the open, with no trace left.
"""

import inspect
import multiprocessing
import os
import sys
import sysconfig
import tempfile
import threading
from collections.abc import Iterator
from contextlib import suppress
from importlib import import_module
from types import FrameType
from typing import TYPE_CHECKING, Any

from hvdgluon.drop_in.private import overlay
from hvdgluon.drop_in.single.generators import EqualGenerators
from hvdgluon.errors import HvdgluonError, UsageError
from hvdgluon.hooks import replace, when_imported
from hvdgluon.launch import outer_job
from hvdgluon.launch.keeper import SCRATCH_VARIABLE
from hvdgluon.launch.outer.key import user_key

if TYPE_CHECKING:
    from hvdgluon.drop_in.single.session import Session

_HAS_ENGINE_VARIABLE, _OWN_SCRATCH_VARIABLE = "HVDGLUON_HAS_ENGINE", "HVDGLUON_OWN_SCRATCH"
_OF_THE_JOB = ("KVSTORE_SECRET", "DMLC_PS_ROOT_PORT", "HOROVOD_GLOO_RENDEZVOUS_PORT")
_CHANGES = {
    *("os.mkdir", "os.remove", "os.rename", "os.rmdir", "os.link", "os.symlink", "os.truncate"),
    *("open", "os.system", "subprocess.Popen", "sqlite3.connect"),
}
_NEVER_WAITED_FOR = ("tempfile", "hvdgluon.comm.", "hvdgluon.launch.", "hvdgluon.tensors.")
_INSTALLED = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))


class SingleProcess:
    """What `check`, `compare` and the drop-in runner share."""

    def __init__(self, rank: int, seed: str) -> None:
        self.rank = rank
        self.session: Session | None = None
        self._generators = EqualGenerators(seed)
        when_imported("mxnet", self._begin_session)

    def before_engine(self) -> None:
        """The script is about to start Horovod, a distributed kvstore or a job of hvdgluon."""
        if self.session and self.session.has_communicated:
            raise UsageError(
                "The script starts its engine after it has run nets as a single process, so "
                "their work has been split already. Start the engine first."
            )
        self._generators.is_on = False
        if self.session:
            self.session.end()

    def _begin_session(self) -> None:
        if any(module.startswith("hvdgluon.") for module in _modules_being_imported()):
            self.before_engine()  # the script has imported a part of hvdgluon
        if self._generators.is_on:
            from hvdgluon.drop_in.single.session import Session

            self.session = Session(self.rank, self._generators)


class FirstRank(SingleProcess):
    """Its writes are real, and the others would see them too early. So it lets them go first."""

    def __init__(self, seed: str, may_join_early: bool) -> None:
        super().__init__(0, seed)
        self._may_join_early, self._pid = may_join_early, os.getpid()
        self._is_waiting = False
        self._calls_at_wait = -1
        sys.addaudithook(self._audit)

    def finish(self, has_failed: bool) -> None:
        if self._generators.is_on and not has_failed:
            _job().current_group()
            assert self.session
            print(f"hvdgluon: {self.session.summary()}", file=sys.stderr)

    def _begin_session(self) -> None:
        super()._begin_session()
        from mxnet.base import _LIB

        for name in ("MXNDArraySave", "MXSymbolSaveToFile"):
            replace(_LIB, name, self._save)

    def _save(self, save: Any, *args: Any) -> Any:
        self._let_others_pass()
        return save(*args)

    def _audit(self, event: str, args: tuple[Any, ...]) -> None:
        if event in _CHANGES and (event != "open" or args[2] & (os.O_ACCMODE | os.O_CREAT)):
            path = str(args[0])
            if not isinstance(args[0], int) and "__pycache__" not in path and path != os.devnull:
                self._let_others_pass()

    def _let_others_pass(self) -> None:
        is_main = threading.current_thread() is threading.main_thread() and os.getpid() == self._pid
        if self._generators.is_on and is_main and not self._is_waiting and _is_scripts_doing():
            self._is_waiting = True
            with suppress(HvdgluonError):  # the next collective call tells what is wrong
                self._wait()
            self._is_waiting = False

    def _wait(self) -> None:
        has_joined, current_group = _job().has_joined, _job().current_group
        # The others join when they first have something to share.
        if has_joined() and current_group().watchdog.calls != self._calls_at_wait:
            current_group().let_others_pass()
        if has_joined() or self._may_join_early:
            self._calls_at_wait = current_group().watchdog.calls


class OtherRank(SingleProcess):
    def __init__(self, rank: int, seed: str) -> None:
        if outer_job.outer_job():
            with suppress(UsageError):  # the job may have another secret
                user_key()  # it is made before writes turn private
        if SCRATCH_VARIABLE not in os.environ:  # under another launcher
            os.environ[SCRATCH_VARIABLE] = os.path.realpath(tempfile.mkdtemp(prefix="hvdgluon-"))
            os.environ[_OWN_SCRATCH_VARIABLE] = "1"
        try:
            overlay.enter(f"rank-{rank}")
        except HvdgluonError as error:
            raise UsageError(
                f"{error} A script that starts an engine itself also runs with "
                f"{_HAS_ENGINE_VARIABLE}=1."
            ) from None
        self._env, self._folder = dict(os.environ), os.getcwd()
        self._streams = os.dup(1), os.dup(2)
        with open(os.devnull, "wb") as nowhere:
            for descriptor in (1, 2):
                os.dup2(nowhere.fileno(), descriptor)
        super().__init__(rank, seed)

    def before_engine(self) -> None:
        super().before_engine()
        for child in multiprocessing.active_children():
            child.kill()
        os.chdir(self._folder)
        self._leave(1, 2)
        overlay.start_again(overlay.without_overlay(self._env) | {_HAS_ENGINE_VARIABLE: "1"})

    def finish(self, has_failed: bool) -> None:
        """The first rank may be waiting for this one, and will usually fail in the same way."""
        try:
            group = _job().current_group()
            if has_failed:
                with suppress(HvdgluonError):
                    group.leave()
        finally:
            self._leave(*[2] * has_failed)

    def _leave(self, *descriptors: int) -> None:
        for descriptor in descriptors:
            with suppress(OSError, ValueError):
                (sys.stdout, sys.stderr)[descriptor - 1].flush()
            os.dup2(self._streams[descriptor - 1], descriptor)
        if self._env.get(_OWN_SCRATCH_VARIABLE):
            overlay.remove(self._env[SCRATCH_VARIABLE])


def start(source: str) -> FirstRank | OtherRank | None:
    """None if there is nothing to split. `source` is the script's text and its arguments."""
    env, outer, engine = os.environ, outer_job.outer_job(), outer_job.engine()
    size = str(outer.size) if outer else env.get("HOROVOD_SIZE") or env.get("DMLC_NUM_WORKER")
    rank = str(outer.rank) if outer else env.get("HVDGLUON_RANK") or env.get("HOROVOD_RANK")
    if engine == "local" or size == "1" or not rank or env.get(_HAS_ENGINE_VARIABLE):
        return None
    seed = repr([outer.identity()] if outer else [env.get(name) for name in _OF_THE_JOB])
    # The servers learn their mode from the first rank when it joins.
    may_join_early = engine != "kvstore" or "async" not in source
    return OtherRank(int(rank), seed) if int(rank) else FirstRank(seed, may_join_early)


def _job() -> Any:
    import_module("mxnet")  # before any module that the session needs is half imported
    return import_module("hvdgluon.comm.job")


def _frames() -> Iterator[tuple[str, FrameType]]:
    frame = inspect.currentframe()
    while frame:
        yield str(frame.f_globals.get("__name__")), frame
        frame = frame.f_back


def _modules_being_imported() -> dict[str, str]:
    """With their files."""
    bodies = ((name, f.f_code) for name, f in _frames() if f.f_code.co_name == "<module>")
    return {name: code.co_filename for name, code in bodies if name != "__main__"}


def _is_scripts_doing() -> bool:
    """Not a library's import, a temporary file, or one of our own calls."""
    importing = _modules_being_imported().items()
    if any(path.startswith(_INSTALLED) or name.startswith("hvdgluon") for name, path in importing):
        return False
    return not any(name.startswith(_NEVER_WAITED_FOR) for name, _ in _frames())
