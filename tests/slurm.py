"""A real Slurm of the tests' own, with two nodes, in network namespaces that lead nowhere."""

import contextlib
import os
import secrets
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

import pytest
from needs import missing, need_lab
from paths import TESTS
from ssh_lab import Disks, kill_together, processes_in

from hvdgluon.launch.lab.network import Lab

NODES = ("n1", "n2")  # no name server or hosts file knows them

_CONFIGURATION = """\
ClusterName=test
SlurmctldHost=localhost({controller})
SlurmUser=root
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/state
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/%n.pid
SlurmdSpoolDir={folder}/spool-%n
SlurmdLogFile={folder}/%n.log
SlurmdParameters=config_overrides
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_interval=1,sched_min_interval=0,bf_interval=1
MpiDefault=none
MailProg=/bin/true
JobRequeue=1
KillWait={kill_wait}
ReturnToService=2
NodeName=n1 NodeAddr={addresses[0]} Port=7001 CPUs={cpus}
NodeName=n2 NodeAddr={addresses[1]} Port=7002 CPUs={cpus}
PartitionName=all Nodes=ALL Default=YES State=UP
"""


class Slurm:
    """`namespaces` maps each node to its namespace. Commands run in the controller's."""

    def __init__(self, lab, folder, separate_hosts):
        self.lab, self.folder = lab, folder
        self.hub = lab.namespaces[lab.hub.address]
        hosts = lab.hosts if separate_hosts else [lab.hub, lab.hub]
        self.namespaces = {n: lab.namespaces[h.address] for n, h in zip(NODES, hosts, strict=True)}
        self.disks, self.daemons = Disks(folder), []
        self.variables = {"SLURM_CONF": str(folder / "slurm.conf")}

    def start(self, *command, env=None, cwd=TESTS, **options):
        """A `Popen` of srun, sbatch, scancel or the like. `env` adds to the environment."""
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        env = os.environ | self.variables | (env or {})
        words = list(map(str, command))
        return self.hub.call(
            lambda: subprocess.Popen(words, env=env, cwd=cwd, text=True, **pipes | options)
        )

    def run(self, *command, timeout=120, **options):
        return self.finish(self.start(*command, **options), timeout)

    def finish(self, process, timeout=120):
        try:
            out, err = process.communicate(timeout=timeout)
        except subprocess.TimeoutExpired:
            self.cancel_all()
            process.kill()
            pytest.fail(f"{process.args} hung: {process.communicate()}")
        return subprocess.CompletedProcess(process.args, process.returncode, out, err)

    def output(self, *command, **options):
        result = self.run(*command, **options)
        assert result.returncode == 0, result.stderr
        return result.stdout.strip()

    def submit(self, *arguments, **options):
        """The id of a new batch job."""
        return self.output("sbatch", "--parsable", *arguments, **options)

    def state(self, job):
        return self.output("squeue", "--noheader", "--states=all", "--format=%T", "--jobs", job)

    def start_again(self, job):
        """Slurm holds a requeued job for two minutes, since its old credential is revoked."""
        self.wait_until(lambda: self.state(job) == "PENDING")
        deadline = time.monotonic() + 60
        while self.state(job) != "RUNNING":
            assert time.monotonic() < deadline, self.logs()
            time.sleep(2)  # the revocation covers the rest of its second
            self.run("scontrol", "update", f"JobId={job}", "StartTime=now")
            self.run("scontrol", "release", job)

    def wait_until_idle(self):
        self.wait_until(lambda: not self.output("squeue", "--noheader"))

    def wait_for_both_nodes(self):
        self.wait_until(lambda: self.run("sinfo", "-h", "-o", "%D %t").stdout == "2 idle\n")

    def processes(self, node):
        return processes_in(self.namespaces[node], self.daemons)

    def cancel_all(self):
        self.run("scancel", "--partition=all")

    def wait_until(self, condition, seconds=90):
        deadline = time.monotonic() + seconds
        while not (result := condition()):
            assert time.monotonic() < deadline, f"Waited in vain. Slurm's logs:\n{self.logs()}"
            time.sleep(0.1)
        return result

    def logs(self):
        return "\n".join(f"{p.name}:\n{p.read_text()[-1500:]}" for p in self.folder.glob("*.log"))


@contextlib.contextmanager
def private_slurm(separate_hosts=False, cpus=8, kill_wait=10):
    """With `separate_hosts` each node has a namespace and an address. Otherwise both are 127.0.0.1.

    `kill_wait` is the seconds from SIGTERM to SIGKILL when a job is cancelled.
    """
    need_lab()
    munged, slurmctld, slurmd, srun = (
        shutil.which(name) or shutil.which(name, path="/usr/sbin")
        for name in ("munged", "slurmctld", "slurmd", "srun")
    )
    if not (munged and slurmctld and slurmd and srun and os.getuid() == 0):
        missing("These need root, slurmctld, slurmd, slurm-client and munge.")
    with contextlib.ExitStack() as stack:
        # Not pytest's folder: the path of a Unix socket must be short.
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="slurm-")))
        lab = stack.enter_context(contextlib.closing(Lab(2)))
        stack.callback(_end_processes_in, lab)
        slurm = Slurm(lab, folder, separate_hosts)
        addresses = [host.address if separate_hosts else "127.0.0.1" for host in lab.hosts]
        (folder / "slurm.conf").write_text(
            _CONFIGURATION.format(
                folder=folder,
                controller=lab.hub.address,
                addresses=addresses,
                cpus=cpus,
                kill_wait=kill_wait,
            )
        )
        (folder / "munge.key").touch(0o600)
        (folder / "munge.key").write_bytes(secrets.token_bytes(128))

        def start_daemon(name, namespace, *command):
            with open(folder / f"{name}-output.log", "w") as log:
                streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
                env = os.environ | slurm.variables
                daemon = namespace.call(lambda: subprocess.Popen(command, env=env, **streams))
            slurm.daemons.append(stack.enter_context(daemon).pid)
            stack.callback(daemon.kill)

        files = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed")]
        socket = folder / "munge.socket"
        start_daemon("munged", slurm.hub, munged, "-F", "--force", f"--socket={socket}", *files)
        slurm.wait_until(socket.exists)
        start_daemon("slurmctld", slurm.hub, slurmctld, "-D", "-i")
        slurm.wait_until(lambda: "Running as primary" in slurm.logs())
        for node, namespace in slurm.namespaces.items():
            start_daemon(node, namespace, *slurm.disks.mounted(node), slurmd, "-D", "-N", node)
        slurm.wait_for_both_nodes()
        yield slurm


def _end_processes_in(lab):
    """slurmstepd and its tasks are not our children, but only we start anything in the lab."""
    for namespace in lab.namespaces.values():
        kill_together(processes_in(namespace, [os.getpid()]))


@pytest.fixture(scope="session")
def slurm():
    """Two nodes that are separate hosts."""
    with private_slurm(separate_hosts=True) as cluster:
        yield cluster


@pytest.fixture(scope="session")
def slurm_on_one_host():
    """Two nodes that share a machine and an address."""
    with private_slurm() as cluster:
        yield cluster
