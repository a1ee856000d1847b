"""What takes the largest part of a measured step, and what would shorten it."""

from dataclasses import dataclass

from hvdgluon.tools.measure.compare.results import Results, RunResult


@dataclass(frozen=True)
class Bottleneck:
    name: str
    evidence: str
    cure: str


NOT_SPLIT = "not split up"


def split_step(run: RunResult, results: Results) -> dict[str, float]:
    """Parts that add up to rank 0's mean step. The verdict and the chart both use them."""
    times = run.time_ms
    step, data = sum(times.values()), times.get("data", 0)
    if "compute" not in times:
        return {"the data loader": data, NOT_SPLIT: step - data}
    slowed = results.workload.straggler if run.is_synchronous and run.workers > 1 else 1
    # Stock trainers do not time their waits, and results without `threads` mix them with travel.
    waited = times["wait"] if "wait" in times and run.threads else (slowed - 1) * times["compute"]
    worker_link, server_link = link_ms(run)
    if not run.is_synchronous and run.step_ms:
        # Bytes are for a global batch, but a worker that outruns the others steps more often.
        server_link *= min(1, step / run.step_ms)
    # Rounding must not blame servers whose links are no busier than a worker's.
    link = "the server link" if server_link > 1.1 * worker_link else "the worker link"
    crowded = results.outnumber_cores(run.workers)
    waiting = "the straggler" if slowed > 1 else "the cores" if crowded else "the other ranks"
    # What is left is the engine's own work, and the wait for a core if they are too few.
    rest = "the update" if run.backend == "local" else "the cores" if crowded else "the engine"
    parts: dict[str, float] = {}
    for name, milliseconds in (
        ("the data loader", data),
        ("compute", times["compute"]),
        ("the update", times.get("update", 0)),
        (waiting, waited),
        (link, max(worker_link, server_link)),
        (rest, step),
    ):
        left = max(0, step - sum(parts.values()))  # a link also works during the other parts
        parts[name] = parts.get(name, 0) + min(milliseconds, left)
    return parts


def find_bottleneck(run: RunResult, results: Results) -> Bottleneck | None:
    """None for a result that lacks the breakdown."""
    if "compute" not in run.time_ms:
        return None
    parts = split_step(run, results)
    name = max(parts, key=parts.__getitem__)
    share = f"{parts[name]:,.1f} ms of a mean step's {sum(parts.values()):,.1f}"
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
    if name == "compute" and run.sync_batch_norm:
        return (
            "Forward and backward, with batch norm's exchanges, take {}",
            "Add workers or faster devices, or raise the batch size to make fewer exchanges.",
        )
    # Only hvdgluon.Trainer has that option.
    accumulate = ", or use accumulate=" if run.is_synchronous and not run.stock else ""
    return {
        "compute": (
            "Forward and backward take {}",
            "Add workers or faster devices. Another engine would gain little.",
        ),
        "the data loader": (
            "Waiting for the next batch, and other work between steps, take {}",
            "Speed up the loader first: give it num_workers, or prepare the data beforehand. "
            "Another engine would gain little.",
        ),
        "the other ranks": (
            "Waiting for the slowest rank to finish its batch takes {}",
            "Give the ranks equal work and equal hosts, or stop waiting (--modes async,easgd).",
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
            "Waiting for a worker's bytes takes {}",
            f"More servers will not help. {fewer_bytes}",
        ),
        "the server link": ("Waiting for the busiest server's bytes takes {}", servers),
        "the engine": (
            "Copying, encoding and exchanging messages take {}",
            f"To give each exchange more work, raise the batch size{accumulate}.",
        ),
    }[name]
