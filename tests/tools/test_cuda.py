"""CUDA installs, with a stub for the driver and tiny wheels that own MXNet's and NVIDIA's files."""

import os
import subprocess
import sys
import warnings
import zipfile
from importlib import metadata
from pathlib import Path
from types import SimpleNamespace

import mxnet as mx
import numpy as np
import pytest

from hvdgluon import cuda
from hvdgluon.tools.doctor import gpu_trial, gpus
from hvdgluon.tools.install import driver, environment, mxnet_wheel, nccl, recipe, wheel
from hvdgluon.tools.install.commands import SetupError

ROOT = Path(__file__).parents[2]


def ignore_progress(stage, percent):
    pass


@pytest.fixture
def host(stub_driver, monkeypatch):
    """Call it with the compute capabilities of the host's GPUs, or with None for no driver."""

    def equip(capabilities):
        monkeypatch.setattr(
            driver, "LIBRARY", "libabsent.so" if capabilities is None else str(stub_driver)
        )
        monkeypatch.setenv("STUB_GPUS", capabilities or "")

    equip("80")
    return equip


class Site:
    """A site-packages folder, which the code under test takes for the environment's."""

    def __init__(self, folder):
        self.folder = folder
        folder.mkdir()

    def add(self, name, version="1.9.1", files=None):
        """What an installer does with a wheel. An MXNet's library holds its name."""
        files = files or {"mxnet/__init__.py": b"", "mxnet/libmxnet.so": name.encode()}
        records = f"{name.replace('-', '_')}-{version}.dist-info"
        files[f"{records}/METADATA"] = (
            f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n".encode()
        )
        files[f"{records}/WHEEL"] = (
            b"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
        )
        rows = "".join(f"{path},,{len(content)}\n" for path, content in files.items())
        files[f"{records}/RECORD"] = f"{rows}{records}/RECORD,,\n".encode()
        for path, content in files.items():
            (self.folder / path).parent.mkdir(parents=True, exist_ok=True)
            (self.folder / path).write_bytes(content)
        return files

    def find_spec(self, name):
        origin = self.folder / name / "__init__.py"
        return SimpleNamespace(origin=str(origin)) if origin.exists() else None


@pytest.fixture
def site(tmp_path, monkeypatch):
    site = Site(tmp_path / "site")
    monkeypatch.setattr(cuda, "util", site)
    search = metadata.Distribution.discover
    monkeypatch.setattr(
        metadata.Distribution,
        "discover",
        lambda **wanted: search(path=[str(site.folder)], **wanted),
    )
    return site


@pytest.mark.parametrize(
    ("installed", "replaced"),
    [
        ("mxnet", None),
        ("mxnet-cu117", None),
        ("mxnet mxnet-cu117", None),
        ("mxnet-cu112 mxnet", "mxnet-cu112"),
        ("mxnet-cu102mkl mxnet", "mxnet-cu102mkl"),
    ],
)
def test_only_a_replaced_cuda_mxnet_is_named(site, host, installed, replaced):
    site.add("mxnet-cuda-addon", files={"addon.py": b""})
    for name in installed.split():
        site.add(name)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        cuda.warn_if_cuda_mxnet_was_replaced()
    findings, plan = list(gpus.examine_cuda_wheel()), mxnet_wheel.plan_mxnet(cuda=False)
    if replaced:
        assert f"{replaced} was overwritten" in str(caught[0].message)
        assert "hvdgluon setup" in str(caught[0].message)
        assert findings[0].essential and replaced in findings[0].detail
        assert (plan.name, plan.install) == (replaced, True)
    else:
        assert not caught and not findings
        assert (plan.name, plan.install) == (installed.split()[-1], False)


def test_a_library_that_the_user_has_changed_is_left_alone(site, host):
    site.add("mxnet")
    site.add("mxnet-cu117")
    (site.folder / "mxnet/libmxnet.so").write_text("stripped, or patched")
    assert cuda.replaced_cuda_wheel() is None
    plan = mxnet_wheel.plan_mxnet(cuda=False)
    assert (plan.name, plan.install) == ("mxnet-cu117", False)


def test_files_that_an_uninstall_took_are_brought_back(site):
    site.add("mxnet")
    for file in (site.folder / "mxnet").iterdir():
        file.unlink()
    assert mxnet_wheel.plan_mxnet(cuda=False) == mxnet_wheel.MXNetPlan("mxnet", "1.9.1", True)


@pytest.mark.parametrize("flag", [True, False])
def test_no_cuda_mxnet_is_installed_where_it_could_not_be_imported(site, host, flag):
    host(None)
    site.add("mxnet-cu112")
    site.add("mxnet")
    with pytest.raises(SetupError, match="needs NVIDIA's driver"):
        mxnet_wheel.plan_mxnet(cuda=flag)


def test_libraries_of_another_cuda_are_not_overwritten(site, host):
    site.add("mxnet")
    site.add("nvidia-ml-py", files={"pynvml.py": b""})
    assert mxnet_wheel.plan_mxnet(cuda=True).install
    site.add("nvidia-nccl-cu12", files={"nvidia/nccl/lib/libnccl.so.2": b""})
    with pytest.raises(SetupError, match="overwrite files of nvidia-nccl-cu12,"):
        mxnet_wheel.plan_mxnet(cuda=True)


def test_an_mxnet_that_hides_the_installed_one_is_named(site, tmp_path, monkeypatch):
    site.add("mxnet")
    monkeypatch.setattr(mxnet_wheel, "run_pip", lambda *arguments, **options: None)
    plan = mxnet_wheel.MXNetPlan("mxnet-cu117", "1.9.1", install=True)
    with pytest.raises(SetupError, match="finds another copy first"):
        mxnet_wheel.install_mxnet(plan, tmp_path / "log", ignore_progress)


def test_pip_swaps_the_wheels_and_mxnet_finds_the_libraries_unaided(tmp_path, stub_driver):
    """With the real pip and loader, in an environment of its own."""
    wheels, scratch = tmp_path / "wheels", Site(tmp_path / "scratch")
    wheels.mkdir()

    def publish(name, version, files):
        path = wheels / f"{name.replace('-', '_')}-{version}-py3-none-any.whl"
        with zipfile.ZipFile(path, "w") as archive:
            for file, content in scratch.add(name, version, files).items():
                archive.writestr(file, content)

    def library(name, *flags):
        command = ["gcc", "-shared", f"-Wl,-soname,{name}", *flags, "-xc", os.devnull]
        subprocess.run([*command, "-o", tmp_path / name], check=True)
        return tmp_path / name

    nvrtc = library("libnvrtc.so.11.2")
    libmxnet = library("libmxnet.so", "-Wl,--no-as-needed,-rpath,$ORIGIN", nvrtc).read_bytes()
    loader = b"import ctypes; ctypes.CDLL(__path__[0] + '/libmxnet.so')"
    publish("mxnet-cu117", "1.9.1", {"mxnet/__init__.py": loader, "mxnet/libmxnet.so": libmxnet})
    for name, version in mxnet_wheel.NVIDIA_LIBRARIES.items():
        file = nvrtc.name if "nvrtc" in name else f"lib{name}.so.1"
        publish(name, version, {f"nvidia/{name}/lib/{file}": nvrtc.read_bytes()})

    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "env"], check=True)
    [packages] = (tmp_path / "env").glob("lib/*/site-packages")
    (packages / "pip").symlink_to(metadata.distribution("pip").locate_file("pip"))
    scratch.folder = packages
    scratch.add("mxnet-cu112")
    scratch.add("mxnet")
    env = {"PIP_CONFIG_FILE": os.devnull, "PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(wheels)}

    def python(*arguments, **more):
        command = [tmp_path / "env/bin/python", *arguments]
        done = subprocess.run(command, env=env | more, cwd=wheels, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    script = f"""
from pathlib import Path
from hvdgluon.tools.install.mxnet_wheel import install_mxnet, plan_mxnet
for _ in range(2):
    install_mxnet(plan_mxnet(cuda=True), Path({str(tmp_path / "log")!r}), print)
"""
    stages = python("-c", script, PYTHONPATH=str(ROOT), LD_LIBRARY_PATH=str(stub_driver.parent))
    assert stages.count("Installing mxnet-cu117") == stages.count("NVIDIA's libraries") == 1
    python("-c", "import mxnet")
    records = sorted(path.name for path in packages.glob("mxnet*.dist-info"))
    assert records == ["mxnet-1.9.1.dist-info", "mxnet_cu117-1.9.1.dist-info"]
    python("-m", "pip", "uninstall", "--yes", "mxnet-cu117")
    assert not (packages / "mxnet").exists()
    assert len(list(packages.glob("nvidia/*/lib/*"))) == len(mxnet_wheel.NVIDIA_LIBRARIES)


@pytest.mark.parametrize(
    ("installed", "capabilities", "expected"),
    [
        ("mxnet", None, None),
        ("mxnet", "80 90", "will go unused. `hvdgluon setup --cuda`"),
        ("mxnet", "", "will go unused. `hvdgluon setup --cuda`"),
        ("mxnet", "90", "would not help"),
        ("mxnet-cu117", "50 89", None),
        ("mxnet-cu117", "80 120", "no code for Stub sm_120 (compute capability 12.0)."),
    ],
)
def test_setup_says_which_gpus_go_unused(site, host, installed, capabilities, expected):
    site.add(installed)
    host(capabilities)
    note = mxnet_wheel.gpu_note()
    assert expected in note if expected else note is None


def verdicts(**arguments):
    return [
        ("ok" if found.works else "FAILED" if found.essential else "note", found.detail, found.cure)
        for found in gpus.examine_gpus(**arguments)
    ]


def test_doctor_tells_the_kinds_of_gpu_apart(site, host, tmp_path, monkeypatch):
    site.add("mxnet-cu117")
    host("80 90 75 86 37")
    trial = tmp_path / "trial.py"
    outcomes = {"0": 0, "2": "out of memory", "3": gpu_trial.NOT_VISIBLE}
    trial.write_text(f"import sys; sys.exit({outcomes}[sys.argv[1]])")
    monkeypatch.setattr(gpu_trial, "__file__", str(trial))
    works, too_new, full, unseen, too_old = verdicts(mxnet_has_cuda=True)
    assert works[0] == "ok" and "capability 8.0" in works[1]
    assert too_new[0] == too_old[0] == full[0] == "FAILED"
    assert "9.0): MXNet has no code" in too_new[1] and "H100" in too_new[2]
    assert "3.7): MXNet has no code" in too_old[1]
    assert "out of memory" in full[1]
    assert unseen[0] == "note" and "does not see it" in unseen[1]


def test_doctor_says_why_a_host_shows_no_gpu(site, host, monkeypatch):
    host(None)
    assert verdicts(mxnet_has_cuda=False) == []
    host("")
    assert "shows none" in verdicts(mxnet_has_cuda=True)[0][1]
    monkeypatch.setenv("STUB_INIT_ERROR", "803")
    assert "cuInit with CUDA error 803" in verdicts(mxnet_has_cuda=True)[0][1]


def test_the_gpu_trial_computes_the_gradient_of_its_layers():
    images = np.arange(72).reshape(2, 6, 6) / 72
    windows = np.lib.stride_tricks.sliding_window_view(images.sum(axis=0), (3, 3))
    expected = 2 * np.einsum("yx,yxij->ij", windows.sum(axis=(2, 3)), windows)
    np.testing.assert_allclose(gpu_trial.gradient_on(mx.cpu())[:, 0], [expected] * 2, rtol=1e-5)


@pytest.mark.parametrize(
    ("failure", "cure"),
    [
        ("OSError: libcuda.so.1: cannot open shared object file", "needs NVIDIA's driver"),
        ("OSError: libcudnn.so.8: cannot open shared object file", "setup --cuda"),
        ("OSError: libnvToolsExt.so.1: cannot open shared object file", "setup --cuda"),
        ("OSError: libquadmath.so.0: cannot open shared object file", "libquadmath0"),
    ],
)
def test_each_missing_library_has_its_cure(failure, cure):
    assert cure in mxnet_wheel.import_cure(failure)


@pytest.fixture
def nvcc(tmp_path, monkeypatch):
    """Asks for NCCL on a host without a toolkit. Call it to add one to the end of PATH."""
    for name in ("CUDA_HOME", "HOROVOD_CUDA_HOME", "HOROVOD_NCCL_HOME", "CXX"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv(nccl.VARIABLE, "NCCL")
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(nccl, "_USUAL_CUDA_HOMES", tmp_path / "nowhere")
    monkeypatch.setattr(nccl, "_SYSTEM_PREFIXES", ())

    def add(release, compiling="true"):
        program = tmp_path / release / "bin/nvcc"
        program.parent.mkdir(parents=True)
        answer = f'[ "$1" = --version ] && echo "tools, release {release}, V1" && exit'
        program.write_text(f"#!/bin/sh\n{answer}\n{compiling}\n")
        program.chmod(0o755)
        monkeypatch.setenv("PATH", f"{os.environ['PATH']}:{program.parent}")
        return program

    return add


def test_all_that_an_nccl_build_lacks_is_named_at_once(site, nvcc):
    with pytest.raises(SetupError, match=r"(?s)a CUDA MXNet: add --cuda.*no nvcc was found"):
        nccl.find_toolkit("mxnet")
    nvcc("13.0")
    with pytest.raises(SetupError, match=r"(?s)CUDA 11 toolkit.*is CUDA 13\.0.*nccl\.h"):
        nccl.find_toolkit("mxnet-cu117")
    nvcc("11.7", "echo 'error: unsupported GNU version'; exit 1")
    with pytest.raises(SetupError, match=r"(?s)unsupported GNU version.*CXX=g\+\+-11"):
        nccl.find_toolkit("mxnet-cu117", nccl_is_coming=True)


def test_the_matching_toolkit_and_nvidias_nccl_wheel_are_used(site, nvcc, tmp_path):
    nvcc("13.0")
    matching = nvcc("11.8")
    assert nccl.find_toolkit("mxnet-cu117", nccl_is_coming=True) is None
    files = {"nvidia/nccl/include/nccl.h": b"header", "nvidia/nccl/lib/libnccl.so.2": b"library"}
    site.add("nvidia-nccl-cu11", files=files)
    settings = nccl.find_toolkit("mxnet-cu117").build_settings(tmp_path)
    assert Path(settings["HOROVOD_CUDA_HOME"], "bin/nvcc") == matching
    assert Path(settings["HOROVOD_NCCL_INCLUDE"], "nccl.h").read_text() == "header"
    assert Path(settings["HOROVOD_NCCL_LIB"], "libnccl.so").read_text() == "library"
    assert recipe.wheel_key("mxnet-cu117", nccl=True) != recipe.wheel_key("mxnet-cu117")


def test_gpu_operations_over_mpi_are_refused(monkeypatch):
    monkeypatch.setenv(nccl.VARIABLE, "MPI")
    with pytest.raises(SetupError, match="Set it to NCCL, or unset it"):
        nccl.find_toolkit("mxnet")


def test_variables_exported_for_another_build_do_not_reach_ours(tmp_path, monkeypatch):
    (tmp_path / "setuptools").mkdir()
    (tmp_path / "setuptools/build_meta.py").write_text(
        "import os, pathlib\ndef build_wheel(folder):\n    os.mkdir(folder)\n"
        "    pathlib.Path(folder, 'horovod-0.whl').write_text(' '.join(os.environ))"
    )
    (tmp_path / "setuptools/__init__.py").touch()
    exported = {nccl.VARIABLE, "HOROVOD_GPU_ALLREDUCE", "HOROVOD_CUDA_HOME", "CCL_ROOT"}
    for name in exported:
        monkeypatch.setenv(name, "")
    seen = set(wheel._compile(tmp_path, {}, tmp_path / "log", ignore_progress).read_text().split())
    assert "HOROVOD_WITH_MXNET" in seen
    assert not seen & exported


OURS = f"{recipe.VERSION}+{recipe.LOCAL_VERSION}"


@pytest.mark.parametrize(
    ("version", "features", "mxnet", "operations", "reason"),
    [
        ("0.28.1", "cuda nccl", "mxnet-cu117", "", None),
        ("0.28.1", "cuda nccl", "mxnet-cu117", "NCCL", None),
        ("0.28.1", "", "mxnet", "", None),
        ("0.28.1+hvdgluon.2", "", "mxnet", "", "It is an older build of ours."),
        (OURS, "", "mxnet-cu117", "", None),
        (OURS, "", "mxnet-cu117", "nccl", "It has no NCCL."),
        ("0.28.1+hvdgluon", "", "mxnet-cu117", "", "It cannot take arrays on a GPU."),
    ],
)
def test_which_working_horovod_is_kept(monkeypatch, version, features, mxnet, operations, reason):
    monkeypatch.setenv(nccl.VARIABLE, operations)
    monkeypatch.setattr(environment, "allreduce_failure", lambda: None)
    monkeypatch.setattr(environment, "_horovod_has", features.split().__contains__)
    assert environment._reason_to_replace(version, mxnet_wheel.MXNetPlan(mxnet, "1.9.1")) == reason


def test_a_horovod_with_nccl_is_not_replaced_unasked(tmp_path, monkeypatch):
    (tmp_path / "horovod").mkdir()
    (tmp_path / "horovod/__init__.py").touch()
    (tmp_path / "horovod/mxnet.py").write_text("def nccl_built(): return 22105")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setattr(environment, "allreduce_failure", lambda: "Gloo is not built")
    with pytest.raises(SetupError, match=r"(?s)has NCCL, so it was left alone.*--force"):
        environment._reason_to_replace("0.28.1", mxnet_wheel.MXNetPlan("mxnet-cu117", "1.9.1"))


@pytest.mark.parametrize(
    ("arguments", "expected"), [([], False), (["CUDA=0"], False), (["CUDA=1"], True)]
)
def test_make_adds_cuda_to_a_ready_venv(tmp_path, arguments, expected):
    inputs = ("pyproject.toml", "constraints.txt", "hvdgluon/tools/install/numpy_aliases.py")
    for name in (*inputs, ".venv/pyvenv.cfg", ".venv/.packages", ".venv/.ready"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    command = ["make", "--dry-run", "--file", ROOT / "Makefile", "setup", *arguments]
    env = {"PATH": os.environ["PATH"]}
    commands = subprocess.check_output(command, cwd=tmp_path, env=env, text=True)
    assert ("hvdgluon setup" in commands) == ("hvdgluon setup --cuda" in commands) == expected
    assert "pip install" not in commands
