"""What a comparison found, in plain words."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from hvdgluon.tools.measure.compare.bottleneck import counted, find_bottleneck
from hvdgluon.tools.measure.compare.results import Results, RunResult
from hvdgluon.tools.measure.compare.settings import Script
from hvdgluon.units import format_bandwidth

LEAST_DIFFERENCE = 0.05
"""Runs are not alternated, so a smaller difference in speed is noise however steady each was."""
_ACCURACY_LOSS = 0.015
_NAMED_TIES = 4
_LOOSE_TIE = 1.25


@dataclass(frozen=True)
class Verdict:
    """For one kind of link: users choose their setting, but seldom their network."""

    title: str
    findings: dict[str, str]


def describe_workload(results: Results) -> str:
    workload, weights = results.workload, f"({results.parameters:,} weights)"
    if isinstance(workload, Script):
        what = f"{workload.title} {weights}: "
        what += f"device {workload.device}, " if workload.device else ""
        what += f"{workload.steps} timed updates after {workload.warm_up}"
    else:
        what = f"{workload.model} {weights} on {workload.data}: "
        what += f"epochs {workload.epochs}, global batch {workload.batch_size}"
    where = f"cores {results.cores}, threads per rank {results.threads_per_rank}"
    where = f"hosts {' '.join(results.hosts)}" if results.hosts else where
    slowed = f", one worker {workload.straggler:g} times slower" if workload.straggler > 1 else ""
    return f"{what}, {where}{slowed}"


def by_link(results: Results) -> dict[str, list[RunResult]]:
    """The distributed runs that ended well, under a title for their links."""
    groups: dict[str, list[RunResult]] = {}
    for run in results.runs:
        if run.backend != "local" and not run.error:
            link = "your hosts" if results.hosts else "one host"
            link = f"{format_bandwidth(run.bandwidth)} links" if run.bandwidth else link
            groups.setdefault(f"On {link}", []).append(run)
    return groups


def reference_of(results: Results) -> RunResult | None:
    return next((run for run in results.runs if run.backend == "local" and not run.error), None)


def fastest_alone(runs: Sequence[RunResult]) -> RunResult | None:
    """What a distributed run has to beat: the reference, or a synchronous job of one."""
    alone = (run for run in runs if run.workers == 1 and run.is_exact and not run.error)
    return max(alone, key=speed, default=None)


def speed(run: RunResult) -> float:
    return run.samples_per_second or 0


def is_tie(one: RunResult, other: RunResult) -> bool:
    slower, faster = sorted((one, other), key=speed)
    slower_at_best = max(slower.samples_per_second_range or [speed(slower)])
    faster_at_worst = min(faster.samples_per_second_range or [speed(faster)])
    return slower_at_best >= faster_at_worst or _ratio(faster, slower) < 1 + LEAST_DIFFERENCE


def judge(results: Results) -> list[Verdict]:
    return [Verdict(title, _findings(runs, results)) for title, runs in by_link(results).items()]


def _findings(runs: list[RunResult], results: Results) -> dict[str, str]:
    reference = reference_of(results)
    alone = fastest_alone([reference, *runs] if reference else runs)
    # A job of one distributes nothing. It is there as the start of the scaling curves.
    runs = [run for run in runs if run.workers > 1] or runs
    runs = sorted(runs, key=speed, reverse=True)
    batch_norm = _batch_norm(runs)
    # Whoever asks for batch norm across ranks chooses among the runs that have it.
    runs = [run for run in runs if run.sync_batch_norm] or runs
    # A stock trainer in a script does not tell where its time goes.
    explained = next((run for run in runs if "compute" in run.time_ms), runs[0])
    fastest, bottleneck = runs[0], find_bottleneck(explained, results)
    whose = "" if explained is fastest else f" That is for {explained.name}."
    changes = [bottleneck.cure] if bottleneck else []
    if fastest.workers == 1:
        alone, changes = None, ["Give --workers 2 or more, to see what distributing gains."]
    elif alone and (speed(alone) > speed(fastest) or is_tie(alone, fastest)):
        if bottleneck and bottleneck.name == "compute":  # its usual cure is more workers
            changes = ["To give each worker more to do, raise the batch size."]
        changes.insert(0, "Train in one process for now, since more gain nothing here.")
    findings = {
        "Fastest": _fastest(runs, alone),
        "Bottleneck": bottleneck
        and f"{bottleneck.name.capitalize()}. {bottleneck.evidence}.{whose}",
        "Change": " ".join(changes),
        "Accuracy": reference and _accuracy(runs, reference),
        "Batch norm": batch_norm,
    }
    if fastest.workers > 1:
        findings |= {"Engine": _engine(runs), "Servers": _servers(runs, results)}
    return {heading: text for heading, text in findings.items() if text}


def _fastest(runs: Sequence[RunResult], alone: RunResult | None) -> str:
    best, *others = runs
    tied = [run for run in others if is_tie(best, run)]
    text = f"{best.name}, at {speed(best):,.0f} samples a second."
    if tied:
        names = ", ".join(run.name for run in tied[:_NAMED_TIES])
        unnamed = f" and {len(tied) - _NAMED_TIES} more" * (len(tied) > _NAMED_TIES)
        text += f" Within noise it is a tie with {names}{unnamed}.{_doubt(best, tied[-1])}"
    stock = next((run for run in runs if run.stock), None)
    if stock and not is_tie(best, stock):
        text += f" That is {_ratio(best, stock):.2f} times the fastest stock trainer."
    if alone and is_tie(best, alone):
        text += f" It is a tie with one process alone.{_doubt(best, alone)}"
    elif alone and speed(best) > speed(alone):
        text += f" It is {_ratio(best, alone):.2f} times as fast as one process alone."
    elif alone:
        text += f" One process alone is {_ratio(alone, best):.2f} times as fast."
    return text


def _accuracy(runs: Sequence[RunResult], reference: RunResult) -> str | None:
    def loss(run: RunResult) -> float:
        return (reference.accuracy or 0) - (run.accuracy or 0)

    if loss(runs[0]) <= _ACCURACY_LOSS:
        return None
    text = f"{runs[0].name} ends {100 * loss(runs[0]):.1f} points below the reference."
    sound = next((run for run in runs if loss(run) <= _ACCURACY_LOSS), None)
    within = f"within {100 * _ACCURACY_LOSS:g} points"
    return f"{text} The fastest {within} is {sound.name}." if sound else f"{text} None is {within}."


def _batch_norm(runs: Sequence[RunResult]) -> str | None:
    """Each run with batch norm across ranks, against the same setting without."""
    plain = {
        replace(run, sync_batch_norm=True).setting: run for run in runs if not run.sync_batch_norm
    }
    costs = [
        f"{_ratio(twin, run):.2f} times as long on {twin.name}" + " (a tie)" * is_tie(twin, run)
        for run in runs
        if (twin := plain.get(run.setting))
    ]
    return f"Across ranks, a step takes {', '.join(costs)}." if costs else None


def _engine(runs: Sequence[RunResult]) -> str | None:
    """Between hvdgluon's exact runs through the engines, at the largest size."""
    exact = [run for run in runs if run.is_exact and not run.stock and not run.shared_memory]
    workers = max((run.workers for run in exact), default=0)
    best = {run.backend: run for run in reversed(exact) if run.workers == workers}
    if len(best) < 2:
        return None
    names = {"horovod": "Horovod", "kvstore": "the kvstore"}
    faster, slower = sorted(best.values(), key=speed, reverse=True)
    if doubt := _doubt(faster, slower):
        return f"With {workers} workers it is a tie.{doubt}"
    if is_tie(faster, slower):
        return f"With {workers} workers it is a tie, and Horovod needs no servers."
    return (
        f"With {workers} workers {names[faster.backend]} is {_ratio(faster, slower):.2f} times "
        f"as fast as {names[slower.backend]}."
    )


def _servers(runs: Sequence[RunResult], results: Results) -> str | None:
    """For the first of hvdgluon's modes on the kvstore, at the largest size."""
    ours = [run for run in runs if run.backend == "kvstore" and not run.stock]
    if not ours:
        return None
    best = max(ours, key=lambda run: (run.mode == "sync", run.workers, speed(run)))
    counts = [run for run in ours if (run.mode, run.workers) == (best.mode, best.workers)]
    if len(counts) < 2:
        return None
    counts.sort(key=lambda run: run.servers)
    fewest, most = counts[0], counts[-1]
    start = f"With {best.workers} workers, {best.family}"
    if is_tie(fewest, best):
        if doubt := _doubt(best, fewest):
            return f"{start} with {best.servers} is a tie with {fewest.servers}.{doubt}"
        crowded = f" Here the workers and servers share {counted(results.cores, 'core')}."
        crowded *= results.outnumber_cores(most.workers + most.servers)
        return f"{start} gains nothing from more than {fewest.servers}.{crowded}"
    enough = next(run for run in counts if is_tie(run, best) and not is_tie(run, fewest))
    more = ", and no faster with more" * (enough is not most and not _doubt(best, enough))
    return (
        f"{start} is {_ratio(enough, fewest):.2f} times as fast with {enough.servers} as with "
        f"{fewest.servers}{more}."
    )


def _doubt(one: RunResult, other: RunResult) -> str:
    """A tie between runs that are far apart shows unsteady timing, not equal speed."""
    gap = max(_ratio(one, other), _ratio(other, one))
    if gap < _LOOSE_TIE or not is_tie(one, other):
        return ""
    return (
        f" The timing is so unsteady that it hides a factor of {gap:.1f}: "
        "time more steps, or use a quieter machine."
    )


def _ratio(one: RunResult, other: RunResult) -> float:
    return speed(one) / speed(other)
