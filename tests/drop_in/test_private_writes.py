"""Under the overlay, a program sees what it would have seen, and the real files stay."""

import contextlib
import http.server
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scripts import write

from hvdgluon.drop_in.private.overlay import ROOT_VARIABLE, build_overlay

PATHS = st.sampled_from(
    ["a", "new", "d", "d/b", "d/e", "d/e/c", "d/new", "link", "link/b", "d/../a"]
)
COMMANDS = st.sampled_from(
    [
        *("echo x > {0}", "echo y >> {0}", "rm {0}", "rm -r {0}", "rmdir {0}", "mkdir {0}"),
        *("mkdir -p {0}/p/q", "mv {0} {1}", "mv -T {0} {1}", "cp -r {0} {1}", "ln -s {0} {1}"),
        *("sed -i s/^/z/ {0}", "truncate -s 1 {0}", "touch {0}", "(cd {0} && echo z > ../up)"),
        "env -i sh -c 'echo e > {0}'",
    ]
)
SHOW = "find . -printf '%p %y %l\\n' | sort; grep -r '' . | sort"

DESTRUCTIVE = """
import os, shutil, subprocess, urllib.request
assert open("train.log").read() == "finished" and not os.path.exists("run")
if not os.path.exists("data.bin"):
    gluon.utils.download("{url}/one", "data.bin")
    urllib.request.urlretrieve("{url}/two", "other.bin")
assert open("data.bin").read() + open("other.bin").read() == "/one/two"
"""
OVERWRITING = """
log = open("train.log", "w")
nd.save("best.params", nd.ones(2))
assert nd.load("best.params")[0].sum() == 2
subprocess.run("mkdir -p run; echo $$ > run/pid; mv old older", shell=True)
shutil.rmtree("older", ignore_errors=True)
assert not os.path.exists("old")
"""


def fill(folder):
    (folder / "d" / "e").mkdir(parents=True)
    for name in ("a", "d/b", "d/e/c"):
        (folder / name).write_text(f"{name}\n")
    (folder / "link").symlink_to("d")


def contents(folder):
    files = (path for path in folder.rglob("*") if "out" not in path.relative_to(folder).parts)
    return {path: path.is_file() and (path.read_bytes(), path.stat().st_mtime) for path in files}


@settings(max_examples=150, deadline=None)
@given(st.lists(st.tuples(COMMANDS, PATHS, PATHS), min_size=1, max_size=6))
def test_commands_do_what_they_do_for_real(steps):
    lines = [f"{command.format(*paths)} 2>/dev/null; echo $?" for command, *paths in steps]
    with tempfile.TemporaryDirectory() as name:
        real, kept, root = (Path(name).resolve() / part for part in ("real", "kept", "root"))
        fill(real), fill(kept), root.mkdir()
        before = contents(kept)
        private = {ROOT_VARIABLE: str(root), "LD_PRELOAD": str(build_overlay())}
        expected, got = (
            subprocess.run(
                ["bash", "-c", "\n".join([*lines, SHOW])],
                cwd=folder,
                env=os.environ | env,
                capture_output=True,
            ).stdout
            for folder, env in ((real, {}), (kept, private))
        )
        assert got == expected
        assert contents(kept) == before


@pytest.fixture
def server():
    requests = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.path)
            self.send_response(200)
            self.end_headers()
            self.wfile.write(self.path.encode())

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as listening:
        threading.Thread(target=listening.serve_forever).start()
        yield f"http://127.0.0.1:{listening.server_port}", requests
        listening.shutdown()


@pytest.fixture
def finished_run(tmp_path):
    for name in ("old", "tmp"):
        (tmp_path / name).mkdir()
    for name in ("train.log", "best.params", "old/weights"):
        (tmp_path / name).write_text("finished")
    return os.environ | {"TMPDIR": str(tmp_path / "tmp"), "no_proxy": "127.0.0.1"}


@pytest.mark.system
@pytest.mark.parametrize(
    ("kind", "command"),
    [
        ("plain", ["check"]),
        ("horovod", ["check"]),
        (
            "plain",
            ["compare", "--out=out", "--steps=7", "--warm-up=1", "--workers=2", "--budget=0"],
        ),
    ],
)
def test_looking_changes_nothing(kind, command, server, finished_run, tmp_path):
    url, requests = server
    first_rank = "if rank == 0:\n" + "".join(
        f"    {line}\n" for line in (DESTRUCTIVE.format(url=url) + OVERWRITING).splitlines()
    )
    write(
        tmp_path, kind, before=first_rank, batch="8, num_workers=1", each="x = x.copyto(mx.cpu())"
    )
    before = contents(tmp_path)
    words = ["hvdgluon", *command, "--", "python", "train.py"]
    done = subprocess.run(words, cwd=tmp_path, env=finished_run, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert contents(tmp_path) == before
    assert requests == ["/one", "/two"]


@pytest.mark.system
@pytest.mark.parametrize("command", [["check"], ["compare", "--out", "out"]])
def test_a_killed_command_leaves_nothing(command, server, finished_run, tmp_path):
    url, requests = server
    hang = f"urllib.request.urlopen('{url}/written'); time.sleep(60)"
    write(tmp_path, "plain", before=DESTRUCTIVE.format(url=url) + OVERWRITING + hang)
    before = contents(tmp_path)
    words = [shutil.which("hvdgluon"), *command, "--", sys.executable, "train.py"]
    with subprocess.Popen(words, cwd=tmp_path, env=finished_run) as process:
        while "/written" not in requests and process.poll() is None:
            time.sleep(0.05)
        process.send_signal(signal.SIGKILL)
    deadline = time.monotonic() + 20
    while os.listdir(tmp_path / "tmp") and time.monotonic() < deadline:
        time.sleep(0.05)
    with contextlib.suppress(FileNotFoundError):
        shutil.rmtree(tmp_path / "out")
    assert "/written" in requests and contents(tmp_path) == before
