"""What `--dry-run` prints."""

import os
import re
import shlex
from dataclasses import replace

from hvdgluon.errors import UsageError
from hvdgluon.launch.cluster import Cluster
from hvdgluon.launch.discovery import discover_hosts
from hvdgluon.launch.placement import host_of_each_slot, place
from hvdgluon.launch.spec import JobSpec


def describe_placement(spec: JobSpec) -> str:
    """Each host with its processes. No host is contacted."""
    if spec.cluster and spec.cluster.discovery_script:
        spec = _on_discovered_hosts(spec, spec.cluster, spec.cluster.discovery_script)
    slots = place(spec, cores=[])
    if spec.cluster is not None:
        hosts = [str(host) for host in host_of_each_slot(spec, spec.cluster)]
    elif spec.in_lab:
        hosts = ["network lab"] * len(slots)
    else:
        hosts = ["this host"] * len(slots)
    names: dict[str, list[str]] = {}
    for host, slot in zip(hosts, slots, strict=True):
        names.setdefault(host, []).append(slot.name)
    width = max(map(len, names))
    lines = [f"{host:{width}}  {', '.join(on_host)}" for host, on_host in names.items()]
    launcher = spec.cluster.launcher if spec.cluster else "local"
    words = (re.sub(r"(://[^:/]*:).*@", r"\1***@", os.fspath(word)) for word in spec.command)
    command = shlex.join(words)  # without a Redis URL's password
    return "\n".join([*lines, f"Each worker runs ({spec.backend}, {launcher}): {command}"])


def _on_discovered_hosts(spec: JobSpec, cluster: Cluster, script: str) -> JobSpec:
    if not (hosts := discover_hosts(script)):
        raise UsageError(f"The discovery script {script} lists no hosts now.")
    workers = min(spec.workers, sum(host.slots or 0 for host in hosts))
    return replace(spec, workers=workers, cluster=replace(cluster, hosts=hosts, min_workers=None))
