"""Hosts of the network lab, each behind a real sshd with throwaway keys. It needs root."""

import contextlib
import os
import shutil
import subprocess
import time
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

import psutil

from hvdgluon.launch.lab.namespace import Namespace
from hvdgluon.launch.lab.network import Lab

PORT = 2222
SSHD = shutil.which("sshd", path="/usr/sbin:/usr/bin")


class Disks:
    """Each host sees a folder of its own at `path`."""

    def __init__(self, folder: Path) -> None:
        self.path = folder / "disk"
        self.path.mkdir()

    def of(self, host: str) -> Path:
        return self.path.with_name(f"disk-{host}")

    def mounted(self, host: str) -> list[str]:
        """The words to put before the command of the host's daemon."""
        self.of(host).mkdir()
        mount = 'mount --bind "$0" "$1" && shift && exec "$@"'
        return ["unshare", "--mount", "sh", "-c", mount, str(self.of(host)), str(self.path)]


def processes_in(namespace: Namespace, but: Collection[int]) -> list[psutil.Process]:
    """Only we start anything in a namespace that we have made."""
    name, found = os.readlink(f"/proc/self/fd/{namespace.descriptor}"), []
    for process in psutil.process_iter():
        with contextlib.suppress(OSError):
            if os.readlink(f"/proc/{process.pid}/ns/net") == name and process.pid not in but:
                found.append(process)
    return found


def kill_together(processes: list[psutil.Process]) -> None:
    """All are stopped first, so that none reports another's death."""
    for action in (psutil.Process.suspend, psutil.Process.kill):
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                action(process)


class SshLab:
    def __init__(self, lab: Lab, disks: Disks, servers: list[subprocess.Popen]) -> None:
        self.lab, self.disks, self.folder = lab, disks, disks.path.parent
        self.addresses = [host.address for host in lab.hosts]
        self.hub = lab.namespaces[lab.hub.address]
        self.options = f"-F {self.folder}/ssh_config"
        self._servers = {server.pid for server in servers}

    def set_link(self, address: str, state: str) -> None:
        """`state` is down or up. Nobody is told: packets just stop arriving."""
        self.hub.configure("ip", [f"link set port{self.addresses.index(address)} {state}"])

    def processes(self, address: str) -> list[psutil.Process]:
        """All on that host but its sshd."""
        return processes_in(self.lab.namespaces[address], self._servers)

    def kill_processes(self, address: str) -> None:
        kill_together(self.processes(address))


@contextlib.contextmanager
def ssh_lab(hosts: int, folder: Path, env: Mapping[str, str]) -> Iterator[SshLab]:
    """Logins get `env`, and a HOME without the user's login scripts."""
    for key in ("host_key", "key"):
        command = ["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / key]
        subprocess.run(command, check=True)
    (folder / "known_hosts").write_text("* " + (folder / "host_key.pub").read_text())
    (folder / "ssh_config").write_text(
        f"IdentityFile {folder}/key\nIdentitiesOnly yes\nIdentityAgent none\nPort {PORT}\n"
        f"UserKnownHostsFile {folder}/known_hosts\nKexAlgorithms curve25519-sha256\n"
    )
    settings = " ".join(f"{name}={value}" for name, value in {"HOME": folder, **env}.items())
    (folder / "sshd_config").write_text(
        f"Port {PORT}\nHostKey {folder}/host_key\nAuthorizedKeysFile {folder}/key.pub\n"
        "StrictModes no\nUsePAM no\nPasswordAuthentication no\nPidFile none\nPermitUserRC no\n"
        f"SetEnv {settings}\n"
    )
    os.makedirs("/run/sshd", exist_ok=True)  # sshd insists on this empty folder
    with contextlib.closing(Lab(hosts)) as lab, contextlib.ExitStack() as running:
        servers, disks = [], Disks(folder)
        for host in lab.hosts:
            log = folder / f"sshd-{host.address}.log"
            command = [
                *disks.mounted(host.address),
                SSHD,
                "-D",
                "-f",
                folder / "sshd_config",
                "-E",
                log,
            ]
            server = lab.namespaces[host.address].call(lambda c=command: subprocess.Popen(c))
            servers.append(running.enter_context(server))
            running.callback(server.terminate)
            while not (log.exists() and "listening" in log.read_text()):
                if server.poll() is not None:
                    raise RuntimeError(f"sshd did not start: {log.read_text()}")
                time.sleep(0.02)
        yield SshLab(lab, disks, servers)
