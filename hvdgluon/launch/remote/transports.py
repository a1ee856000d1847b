"""The commands that reach a host: ssh, mpirun, srun and rsync."""

import os
import shlex
import shutil
import sys

from hvdgluon.errors import UsageError
from hvdgluon.launch import slurm
from hvdgluon.launch.cluster import Cluster
from hvdgluon.launch.hostfile import HostEntry

_PACKAGES = {
    "ssh": "openssh-client",
    "mpirun": "openmpi-bin",
    "rsync": "rsync",
    "srun": "slurm-client",
}
# Nobody could answer a prompt, and a host that falls silent must be noticed within 10 seconds.
_SSH_DEFAULTS = (
    "-oBatchMode=yes",
    "-oConnectTimeout=10",
    "-oServerAliveInterval=2",
    "-oServerAliveCountMax=2",
    "-T",
)
# Not `python -m`, which searches the login's folder first: a clone at ~/hvdgluon would hide the
# installed package.
_RUN_AGENT = (
    "import sys; sys.path[:] = filter(None, sys.path); "
    "from hvdgluon.launch.remote.agent import main; main()"
)


def agent_command(cluster: Cluster, host: HostEntry) -> tuple[list[str], dict[str, str]]:
    """The local command that runs an agent on `host`, and its environment."""
    agent = [_python(cluster), "-c", _RUN_AGENT]
    # The agent would take the user's own login for the launcher's connection.
    env = {name: value for name, value in os.environ.items() if name != "SSH_CONNECTION"}
    if _needs_no_login(cluster, host):
        return agent, env
    if cluster.launcher == "slurm":
        return [_find("srun"), *slurm.srun_arguments(host), *agent], slurm.srun_environment(env)
    if cluster.launcher == "ssh":
        command = [_find("ssh"), *_ssh_options(cluster, host), host.name]
        return [*command, f"exec {shlex.join(agent)}"], dict(os.environ)
    # One mpirun a host: it connects standard input only to its first process.
    options = [os.environ.get("OMPI_MCA_plm_rsh_args", ""), *_ssh_options(cluster, host)]  # noqa: SIM112
    command = [_find("mpirun"), "-n", "1", "--host", host.name, "--bind-to", "none", "--wdir", "/"]
    return [*command, *agent], {**os.environ, "OMPI_MCA_plm_rsh_args": " ".join(options).strip()}


def sync_command(cluster: Cluster, host: HostEntry, folder: str) -> list[str]:
    """Copies the working folder to `folder` on the host. It deletes nothing there."""
    # rsync splits this itself. Inside quotes, it reads a doubled quote as one.
    ssh = [_find("ssh"), *_ssh_options(cluster, host)]
    shell = " ".join("'" + word.replace("'", "''") + "'" for word in ssh)
    # The remote shell enters the folder, so that rsync cannot read its name as a pattern.
    remote = f"mkdir -p {shlex.quote(folder)} && cd {shlex.quote(folder)} && rsync"
    return [_find("rsync"), "-az", "-e", shell, f"--rsync-path={remote}", "./", f"{host.name}:./"]


def cure_for_no_agent(cluster: Cluster, host: HostEntry) -> str:
    login = shlex.join(["ssh", *_login_options(cluster, host), host.name, "true"])
    way = f"`{login}` works without a prompt (--ssh-options passes a key or a config)"
    if cluster.launcher == "slurm":
        way = f"`srun --overlap -N 1 -n 1 -w {host.name} true` works"
    cure = (
        f"Check that {way}, and that {_python(cluster)} there has this version of hvdgluon "
        "(--remote-python names another interpreter)."
    )
    if cluster.launcher == "mpi":
        cure += " The host also needs the same Open MPI."
    return cure


def _needs_no_login(cluster: Cluster, host: HostEntry) -> bool:
    """Horovod's users write `-H localhost:4` on machines that run no sshd."""
    plain = not (_login_options(cluster, host) or cluster.python or cluster.sync_folder)
    return plain and cluster.launcher == "ssh" and host.name.lower() in ("localhost", "127.0.0.1")


def _python(cluster: Cluster) -> str:
    return cluster.python or sys.executable


def _login_options(cluster: Cluster, host: HostEntry) -> list[str]:
    user = ["-l", host.user] if host.user else []
    port = ["-p", str(host.port)] if host.port else []
    return [*user, *port, *cluster.ssh_options]


def _ssh_options(cluster: Cluster, host: HostEntry) -> list[str]:
    return [*_login_options(cluster, host), *_SSH_DEFAULTS]  # ssh takes an option's first value


def _find(program: str) -> str:
    if found := shutil.which(program):
        return found
    raise UsageError(
        f"This needs the `{program}` command. "
        f"Install it, for example: apt-get install {_PACKAGES[program]}"
        + "\nOr stay on this host with --launcher local."
        * (program == "srun")
    )
