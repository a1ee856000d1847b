"""What takes the largest part of a measured step, and what would shorten it."""

from dataclasses import dataclass

from hvdgluon.tools.measure.compare.results import Results, RunResult

DATA, SCRIPT, COMPUTE = "the data loader", "the rest of the script", "compute"
SHARED_COMPUTE, WAIT = "compute and its exchanges", "the other ranks"
EXCHANGE, STOCK_STEP, UPDATE = "the exchange", "exchange and update", "the update"

_ACCOUNTED, _LINK_SHARE = 0.6, 0.5
_MOST_LATENCIES = 16


@dataclass(frozen=True)
class Bottleneck:
    name: str
    evidence: str
    cure: str


def split_step(run: RunResult, results: Results) -> dict[str, float]:
    """The milliseconds of each part by its label. The verdict and the chart both use them."""
    is_split = results.script and results.script.written_for == "one process"
    exchanges_in_passes = run.workers > 1 and (is_split or run.sync_batch_norm)
    labels = {
        "data": DATA,
        "compute": SHARED_COMPUTE if exchanges_in_passes else COMPUTE,
        "wait": WAIT,
        "communicate": STOCK_STEP if run.stock else EXCHANGE,
        "update": UPDATE,
        "other": SCRIPT,
    }
    return {label: run.time_ms[part] for part, label in labels.items() if part in run.time_ms}


def find_bottleneck(run: RunResult, results: Results) -> Bottleneck | None:
    """None for a result that lacks the parts, or whose parts do not account for its step."""
    if "compute" not in run.time_ms or sum(run.time_ms.values()) < _ACCOUNTED * (run.step_ms or 0):
        return None
    parts = split_step(run, results)
    name = max(parts, key=parts.__getitem__)
    share = f"{parts[name]:,.1f} ms of the {sum(parts.values()):,.1f} that a step's parts need"
    if name in (EXCHANGE, STOCK_STEP):
        name = _cause_of_exchange(run, parts[name], results)
    elif name == WAIT and results.workload.straggler > 1:
        name = "the straggler"
    elif name == WAIT and results.outnumber_cores(run.workers):
        name = "the cores"
    evidence, cure = _explain(name, run, results)
    return Bottleneck(name, evidence.format(share), cure)


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def _cause_of_exchange(run: RunResult, milliseconds: float, results: Results) -> str:
    worker = max(run.bytes_sent or 0, run.bytes_received or 0)
    server = max(run.server_bytes, default=0)
    if run.bandwidth and 8000 * max(worker, server) / run.bandwidth > _LINK_SHARE * milliseconds:
        # Rounding must not blame servers whose links are no busier than a worker's.
        return "the server link" if server > 1.1 * worker else "the worker link"
    if run.loss or _MOST_LATENCIES * 1000 * run.latency > milliseconds:
        return "delay and loss" if run.loss else "the latency"
    return "the cores" if results.outnumber_cores(run.workers) else "the engine"


def _explain(name: str, run: RunResult, results: Results) -> tuple[str, str]:
    fewer_bytes = "Send less (--modes compression), raise" if run.is_exact else "Raise"
    if name == "the server link" and run.backend == "redis":
        servers = "Redis is one host. Use the kvstore with several servers."
    elif not run.is_synchronous or run.stock or run.servers < run.workers:
        servers = "Try more --servers."
    else:
        servers = "The servers share the load unevenly. Raise the batch size."
    # Only hvdgluon.Trainer has that option.
    accumulate = ", or use accumulate=" if run.is_synchronous and not run.stock else ""
    fewer_exchanges = f"To exchange less often, raise the batch size{accumulate}."
    return {
        COMPUTE: ("Forward and backward take {}", "Add workers or faster devices."),
        SHARED_COMPUTE: (
            "Forward and backward, with the exchanges inside them, take {}",
            "Add faster devices, or raise the batch size to make fewer exchanges.",
        ),
        DATA: (
            "Fetching and preparing a batch take {}",
            "Speed up the loader: give it num_workers, or prepare the data beforehand.",
        ),
        SCRIPT: (
            "The lines between step() and the next batch take {}",
            "Update metrics and write logs less often.",
        ),
        WAIT: (
            "Waiting for the slowest rank to finish its batch takes {}",
            "Give the ranks equal work and equal hosts.",
        ),
        "the straggler": (
            "Waiting for the slow worker takes {}",
            "Replace the slow worker, or stop waiting for it (--modes async,easgd).",
        ),
        "the cores": (
            f"With {run.workers} workers on {counted(results.cores, 'core')}, ranks that wait for "
            "a core cost {}",
            "Use a machine with more cores.",
        ),
        UPDATE: (
            "The optimizer takes {}",
            f"To run it less often, raise the batch size{accumulate}.",
        ),
        "the worker link": (
            "Waiting for a worker's bytes takes {}",
            f"{fewer_bytes} the batch size, or get faster links.",
        ),
        "the server link": ("Waiting for the busiest server's bytes takes {}", servers),
        "the latency": ("The exchange's round trips take {}", fewer_exchanges),
        "delay and loss": (
            "The exchange, with the packets that TCP resends, takes {}",
            fewer_exchanges,
        ),
        "the engine": ("Copying, encoding and exchanging messages take {}", fewer_exchanges),
    }[name]
