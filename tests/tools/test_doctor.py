import os
import re
import subprocess
import sys
from importlib.metadata import version
from types import SimpleNamespace

from hvdgluon.tools.doctor import libraries
from hvdgluon.tools.install.compiled import COMPILED_PARTS


def doctor(**variables):
    command = [os.path.join(os.path.dirname(sys.executable), "hvdgluon"), "doctor"]
    env = os.environ | variables
    done = subprocess.run(command, capture_output=True, text=True, timeout=280, env=env)
    rows = re.findall(r"^(ok|note|FAILED) +(.{14})(.*(?:\n .*)*)", done.stdout, re.MULTILINE)
    return done, {name.strip(): (verdict, text) for verdict, name, text in rows}


def break_import(folder, module):
    (folder / f"{module}.py").write_text("raise OSError('libabsent.so: cannot open')")
    return str(folder)


def test_both_engines_run_and_missing_extras_are_only_notes(tmp_path, stub_driver):
    gpus = {"LD_LIBRARY_PATH": str(stub_driver.parent), "STUB_GPUS": "80 90"}
    done, found = doctor(PYTHONPATH=break_import(tmp_path, "gluoncv"), PATH=str(tmp_path), **gpus)
    assert done.returncode == 0, done.stdout + done.stderr
    assert found["horovod job"][0] == found["kvstore job"][0] == found["OpenCV"][0] == "ok"
    assert {found[name][0] for name in COMPILED_PARTS} == {"ok"}
    assert "DIST_KVSTORE" in found["MXNet"][1]
    assert "Gloo" in found["Horovod"][1]
    assert found["GluonCV"][0] == found["ssh"][0] == "note"
    assert "openssh-client" in found["ssh"][1]
    assert found["GPU 0"][0] == found["GPU 1"][0] == "note"
    assert "hvdgluon setup --cuda" in found["GPU 0"][1]
    assert "MXNet has no code for it" in found["GPU 1"][1]


def test_a_broken_mxnet_fails_with_its_cause_and_cure(tmp_path, monkeypatch):
    (tmp_path / "home").mkdir()
    (tmp_path / "home" / "hvdgluon.py").write_text("raise ImportError('not the installed one')")
    monkeypatch.chdir(tmp_path / "home")
    done, found = doctor(PYTHONPATH=break_import(tmp_path, "mxnet"))
    assert done.returncode == 1
    assert found["MXNet"][0] == found["kvstore job"][0] == "FAILED"
    assert "libabsent.so" in found["MXNet"][1]
    assert "hvdgluon setup" in found["MXNet"][1]
    assert "Traceback" not in done.stdout + done.stderr


def test_gluoncvs_version_is_the_installed_one(monkeypatch, capsys):
    monkeypatch.setattr(libraries, "import_module", lambda _: SimpleNamespace(__version__="0.11.0"))
    libraries.main()
    assert f'["GluonCV", true, "{version("gluoncv")}"]' in capsys.readouterr().out
