"""What a comparison found, in plain words."""

from collections.abc import Sequence
from dataclasses import dataclass

from hvdgluon.compare.bottleneck import find_bottleneck
from hvdgluon.compare.results import Results, RunResult
from hvdgluon.units import format_bandwidth

LEAST_DIFFERENCE = 0.05
"""Runs are not alternated, so a smaller difference in speed is noise however steady each was."""
_ACCURACY_LOSS = 0.015
_NAMED_TIES = 4


@dataclass(frozen=True)
class Verdict:
    """For one kind of link: users choose their setting, but seldom their network."""

    title: str
    findings: dict[str, str]


def describe_training(results: Results) -> str:
    training = results.training
    slowed = f", one worker {training.straggler:g} times slower" if training.straggler > 1 else ""
    return (
        f"{training.model} ({results.parameters:,} weights) on {training.data}: "
        f"epochs {training.epochs}, global batch {training.batch_size}, "
        f"cores {results.cores}, threads per rank {results.threads_per_rank}{slowed}"
    )


def by_link(results: Results) -> dict[str, list[RunResult]]:
    """The distributed runs that ended well, under a title for their links."""
    groups: dict[str, list[RunResult]] = {}
    for run in results.runs:
        if run.backend != "local" and not run.error:
            link = f"{format_bandwidth(run.bandwidth)} links" if run.bandwidth else "one host"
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
    fastest, bottleneck = runs[0], find_bottleneck(runs[0], results)
    changes = [bottleneck.cure] if bottleneck else []
    if fastest.workers == 1:
        alone, changes = None, ["Give --workers 2 or more, to see what distributing gains."]
    elif alone and (speed(alone) > speed(fastest) or is_tie(alone, fastest)):
        changes.insert(0, "Train in one process for now, since more gain nothing here.")
    findings = {
        "Fastest": _fastest(runs, alone),
        "Bottleneck": bottleneck and f"{bottleneck.name.capitalize()}. {bottleneck.evidence}.",
        "Change": " ".join(changes),
        "Accuracy": reference and _accuracy(runs, reference),
        "Engine": _engine(runs),
        "Servers": _servers(runs),
    }
    return {heading: text for heading, text in findings.items() if text}


def _fastest(runs: Sequence[RunResult], alone: RunResult | None) -> str:
    best, *others = runs
    tied = [run.name for run in others if is_tie(best, run)]
    text = f"{best.name}, at {speed(best):,.0f} samples a second."
    if tied:
        unnamed = [f"{len(tied) - _NAMED_TIES} more"] * (len(tied) > _NAMED_TIES)
        text += f" Within noise it is a tie with {', '.join(tied[:_NAMED_TIES] + unnamed)}."
    stock = next((run for run in runs if run.stock), None)
    if stock and not is_tie(best, stock):
        text += f" That is {_ratio(best, stock):.2f} times the fastest stock trainer."
    if alone and is_tie(best, alone):
        text += " It is a tie with one process alone."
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


def _engine(runs: Sequence[RunResult]) -> str | None:
    """Between hvdgluon's exact runs through the engines, at the largest size."""
    exact = [run for run in runs if run.is_exact and not run.stock and not run.shared_memory]
    workers = max((run.workers for run in exact), default=0)
    best = {run.backend: run for run in reversed(exact) if run.workers == workers}
    if len(best) < 2:
        return None
    names = {"horovod": "Horovod", "kvstore": "the kvstore"}
    faster, slower = sorted(best.values(), key=speed, reverse=True)
    if is_tie(faster, slower):
        return f"With {workers} workers it is a tie, and Horovod needs no servers."
    return (
        f"With {workers} workers {names[faster.backend]} is {_ratio(faster, slower):.2f} times "
        f"as fast as {names[slower.backend]}."
    )


def _servers(runs: Sequence[RunResult]) -> str | None:
    """For the first of hvdgluon's modes on the kvstore, at the largest size."""
    ours = [run for run in runs if run.backend == "kvstore" and not run.stock]
    if not ours:
        return None
    best = max(ours, key=lambda run: (run.mode == "sync", run.workers, speed(run)))
    counts = [run for run in ours if (run.mode, run.workers) == (best.mode, best.workers)]
    if len(counts) < 2:
        return None
    enough = min((run for run in counts if is_tie(run, best)), key=lambda run: run.servers)
    fewest = min(counts, key=lambda run: run.servers)
    start = f"With {best.workers} workers, {best.kind}"
    if enough is fewest:
        return f"{start} gains nothing from more than {fewest.servers}."
    more = ", and no faster with more" * (enough.servers < max(run.servers for run in counts))
    return (
        f"{start} is {_ratio(enough, fewest):.2f} times as fast with {enough.servers} as with "
        f"{fewest.servers}{more}."
    )


def _ratio(one: RunResult, other: RunResult) -> float:
    return speed(one) / speed(other)
