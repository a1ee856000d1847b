"""What takes the largest part of a measured step, and what would shorten it."""

from dataclasses import dataclass

from hvdgluon.compare.results import Results, RunResult


@dataclass(frozen=True)
class Bottleneck:
    name: str
    evidence: str
    cure: str


def find_bottleneck(run: RunResult, results: Results) -> Bottleneck | None:
    """None for a result that lacks the breakdown."""
    if not (step := sum(run.time_ms.values())):
        return None
    compute, update = run.time_ms["compute"], run.time_ms.get("update", 0)
    slowed = results.training.straggler if run.is_synchronous and run.workers > 1 else 1
    worker_link, server_link = link_ms(run)
    if not run.is_synchronous and run.step_ms:
        # Bytes are for a global batch, but a worker that outruns the others steps more often.
        server_link *= min(1, step / run.step_ms)
    # Rounding must not blame servers whose links are no busier than a worker's.
    link = "the server link" if server_link > 1.1 * worker_link else "the worker link"
    parts = {
        "compute": compute,
        "the straggler": (slowed - 1) * compute,
        "the update": update,
        link: max(worker_link, server_link),
    }
    # What is left is the engine's own work, and the wait for a core if they are too few.
    rest = "the cores" if run.workers > results.cores else "the engine"
    parts[rest] = step - sum(parts.values())
    name = max(parts, key=parts.__getitem__)
    share = f"{min(parts[name], step):,.1f} ms of a mean step's {step:,.1f}"
    evidence, cure = _explain(name, run, results)
    return Bottleneck(name, evidence.format(share), cure)


def link_ms(run: RunResult) -> tuple[float, float]:
    """The time that a step's bytes need on a worker's link, and on the busiest server's."""
    if not run.bandwidth:
        return 0, 0
    worker = max(run.bytes_sent or 0, run.bytes_received or 0)
    return 8000 * worker / run.bandwidth, 8000 * max(run.server_bytes, default=0) / run.bandwidth


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def _explain(name: str, run: RunResult, results: Results) -> tuple[str, str]:
    fewer_bytes = (
        "Raise the batch size, or get faster links."
        if not run.is_exact
        else "Send less (--modes compression), raise the batch size, or get faster links."
    )
    if name == "the server link" and run.backend == "redis":
        servers = "Redis is one host. Use the kvstore with several servers, or Horovod."
    elif not run.is_synchronous or run.stock:
        servers = "Add servers if they share the load evenly. If not, use hvdgluon.Trainer."
    elif run.servers >= run.workers:
        servers = "The servers share the load unevenly. Use Horovod, which needs none."
    else:
        servers = f"Add servers, up to {run.workers}, or use Horovod, which needs none."
    # Only hvdgluon.Trainer has that option.
    accumulate = ", or use accumulate=" if run.is_synchronous and not run.stock else ""
    return {
        "compute": (
            "Forward and backward take {}",
            "Add workers or faster devices. Another engine would gain little.",
        ),
        "the straggler": (
            "Waiting for the slow worker takes about {}",
            "Replace the slow worker, or stop waiting for it (--modes async,easgd).",
        ),
        "the cores": (
            f"With {run.workers} workers on {counted(results.cores, 'core')}, waiting for a core "
            "and running the engine take {}",
            f"Use at most {counted(results.cores, 'worker')} here, or a machine with more cores.",
        ),
        "the update": (
            "The optimizer takes {}",
            f"To run it less often, raise the batch size{accumulate}.",
        ),
        "the worker link": (
            "A worker's bytes need {}",
            f"More servers will not help. {fewer_bytes}",
        ),
        "the server link": ("The busiest server's bytes need {}", servers),
        "the engine": (
            "Copying, encoding and exchanging messages take {}",
            f"To give each exchange more work, raise the batch size{accumulate}.",
        ),
    }[name]
