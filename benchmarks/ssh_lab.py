"""Hosts of the network lab, each behind a real sshd with throwaway keys. It needs root."""

import contextlib
import os
import shutil
import subprocess
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

import psutil

from hvdgluon.launch.lab.network import Lab

PORT = 2222
SSHD = shutil.which("sshd", path="/usr/sbin:/usr/bin")


class SshLab:
    def __init__(self, lab: Lab, folder: Path, servers: list[subprocess.Popen]) -> None:
        self.lab, self.folder = lab, folder
        self.addresses = [host.address for host in lab.hosts]
        self.hub = lab.namespaces[lab.hub.address]
        self.options = f"-F {folder}/ssh_config"
        self._servers = {server.pid for server in servers}

    def set_link(self, address: str, state: str) -> None:
        """`state` is down or up. Nobody is told: packets just stop arriving."""
        self.hub.configure("ip", [f"link set port{self.addresses.index(address)} {state}"])

    def processes(self, address: str) -> list[psutil.Process]:
        """All on that host but its sshd. Only this lab's logins start any there."""
        namespace = os.readlink(f"/proc/self/fd/{self.lab.namespaces[address].descriptor}")
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(OSError):
                is_there = os.readlink(f"/proc/{process.pid}/ns/net") == namespace
                found += [process] * (is_there and process.pid not in self._servers)
        return found

    def kill_processes(self, address: str) -> None:
        """All are stopped first, so that none reports another's death."""
        processes = self.processes(address)
        for action in (psutil.Process.suspend, psutil.Process.kill):
            for process in processes:
                with contextlib.suppress(psutil.NoSuchProcess):
                    action(process)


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
        servers = []
        for host in lab.hosts:
            log = folder / f"sshd-{host.address}.log"
            command = [SSHD, "-D", "-f", folder / "sshd_config", "-E", log]
            server = lab.namespaces[host.address].call(lambda c=command: subprocess.Popen(c))
            servers.append(running.enter_context(server))
            running.callback(server.terminate)
            while not (log.exists() and "listening" in log.read_text()):
                if server.poll() is not None:
                    raise RuntimeError(f"sshd did not start: {log.read_text()}")
                time.sleep(0.02)
        yield SshLab(lab, folder, servers)
