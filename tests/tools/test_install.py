"""Set-up, short of compiling Horovod, which `make setup` itself does."""

import os
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from hvdgluon.storage.cache import cache_dir
from hvdgluon.tools.install import recipe, repairs
from hvdgluon.tools.install.commands import SetupError, import_failure, index_settings, run_logged
from hvdgluon.tools.install.environment import allreduce_failure, set_up
from hvdgluon.tools.install.wheel import build_wheel, cached_wheel


def ignore_progress(stage, percent):
    pass


def run_python(*arguments, **env):
    command = [sys.executable, *arguments]
    return subprocess.run(command, env={**os.environ, **env}, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, "/home/ada/.cache/hvdgluon"),
        ({"XDG_CACHE_HOME": "/xdg"}, "/xdg/hvdgluon"),
        ({"XDG_CACHE_HOME": "relative"}, "/home/ada/.cache/hvdgluon"),
        ({"XDG_CACHE_HOME": "/xdg", "HVDGLUON_CACHE": "~/mine"}, "/home/ada/mine"),
    ],
)
def test_cache_folder(monkeypatch, variables, expected):
    blank = {"HOME": "/home/ada", "XDG_CACHE_HOME": "", "HVDGLUON_CACHE": ""}
    for name, value in {**blank, **variables}.items():
        monkeypatch.setenv(name, value)
    assert cache_dir() == Path(expected)


def test_a_wheel_is_not_reused_for_another_mxnet_or_recipe(monkeypatch):
    key = recipe.wheel_key("mxnet-1.9.1")
    assert f"cpython-3{sys.version_info.minor}" in key
    assert key != recipe.wheel_key("mxnet-cu112-1.9.1")
    monkeypatch.setattr(recipe, "PATCHES", recipe.PATCHES[1:])
    assert key != recipe.wheel_key("mxnet-1.9.1")


def test_a_patch_applies_exactly_once_or_fails(tmp_path):
    (tmp_path / "a.cc").write_text("one two two")
    recipe.Patch("a.cc", "one", "1").apply(tmp_path)
    for absent_or_ambiguous in ("one", "two"):
        with pytest.raises(SetupError, match=r"Cannot patch a\.cc"):
            recipe.Patch("a.cc", absent_or_ambiguous, "x").apply(tmp_path)
    assert (tmp_path / "a.cc").read_text() == "1 two two"


def test_pip_follows_uvs_index_unless_it_has_its_own():
    assert index_settings({"UV_DEFAULT_INDEX": "file:///uv"}) == {"PIP_INDEX_URL": "file:///uv"}
    assert index_settings({"UV_INDEX_URL": "file:///uv", "PIP_INDEX_URL": "file:///pip"}) == {}


def test_a_failed_step_shows_the_tail_and_names_the_log(tmp_path):
    log = tmp_path / "setup.log"
    with pytest.raises(SetupError, match="It broke") as caught:
        run_logged(["sh", "-c", "seq -f line%g. 100; exit 1"], log=log, failure="It broke.")
    assert "line100." in str(caught.value)
    assert "line1." not in str(caught.value)
    assert str(log) in str(caught.value)
    assert "line1." in log.read_text()


def test_an_interrupted_step_leaves_no_grandchild(tmp_path):
    grandchildren = []

    def interrupt(line):
        grandchildren.append(psutil.Process(int(line)))
        raise KeyboardInterrupt

    def alive():
        try:
            return grandchildren[0].status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    command = ["sh", "-c", "sleep 60 & echo $!; wait"]
    with pytest.raises(KeyboardInterrupt):
        run_logged(command, log=tmp_path / "log", failure="", on_line=interrupt)
    deadline = time.monotonic() + 5
    while alive() and time.monotonic() < deadline:
        time.sleep(0.01)
    assert not alive()


def test_an_unusable_index_is_reported_and_caches_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path))
    with pytest.raises(SetupError, match=r"Could not fetch.*PIP_INDEX_URL"):
        build_wheel(tmp_path, tmp_path / "setup.log", ignore_progress)
    assert cached_wheel(tmp_path) is None


def test_a_missing_compiler_is_named_before_any_work(tmp_path):
    cache = tmp_path / "cache"
    result = run_python(
        *("-c", "from hvdgluon.cli import main; main()", "setup", "--force"),
        PATH=str(tmp_path),
        CXX="",
        HVDGLUON_CACHE=str(cache),
    )
    assert result.returncode != 0
    assert "needs g++ and make" in result.stderr
    assert "Traceback" not in result.stderr
    assert not cache.exists()


def test_an_unwritable_cache_names_the_setting(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("HVDGLUON_CACHE", str(tmp_path / "file"))
    with pytest.raises(SetupError, match="Set HVDGLUON_CACHE"):
        set_up(ignore_progress)


def test_a_working_horovod_is_left_alone_and_needs_no_compiler(tmp_path, monkeypatch):
    monkeypatch.setenv("HVDGLUON_CACHE", str(tmp_path))
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert "already works" in set_up(ignore_progress)
    assert not list(tmp_path.rglob("*.whl"))


def test_the_proof_fails_on_a_horovod_built_without_mxnet(tmp_path, monkeypatch):
    (tmp_path / "horovod").mkdir()
    (tmp_path / "horovod/__init__.py").touch()
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    assert "horovod.mxnet" in allreduce_failure()


def test_the_numpy_hook_sleeps_until_mxnet_is_imported(tmp_path):
    repairs.install_numpy_hook(tmp_path)
    script = f"""
import site, sys
site.addsitedir({str(tmp_path)!r})
print("numpy" in sys.modules, "hvdgluon" in sys.modules)
import numpy
print("bool" in vars(numpy))
import mxnet
print(vars(numpy)["bool"] is bool, vars(numpy)["int"] is int)
"""
    result = run_python("-c", script)
    assert result.stdout.split() == ["False", "False", "False", "True", "True"], result.stderr


def test_gluoncv_imports_and_a_failed_import_gives_its_reason():
    assert import_failure("gluoncv") is None
    assert "No module named 'not_a_module'" in import_failure("not_a_module")
