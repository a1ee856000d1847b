"""What a comparison found, in plain words. It says only what the figures carry."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from hvdgluon.launch.lab.link import Link
from hvdgluon.tools.measure.compare.bottleneck import COMPUTE, counted, find_bottleneck
from hvdgluon.tools.measure.compare.command import command_for, edit_for
from hvdgluon.tools.measure.compare.figures import is_tie, speed
from hvdgluon.tools.measure.compare.results import Results, RunResult
from hvdgluon.tools.measure.compare.settings import Script

_ACCURACY_LOSS = 0.015
_NAMED_TIES = 4
_LOOSE_TIE = 1.25


@dataclass(frozen=True)
class Verdict:
    """For one kind of link: users choose their setting, but seldom their network."""

    title: str
    findings: dict[str, str]
    command: str


def describe_workload(results: Results) -> str:
    workload, weights = results.workload, f"({results.parameters:,} weights)"
    if isinstance(workload, Script):
        what = f"{workload.title} {weights}: "
        what += f"device {workload.device}, " if workload.device else ""
        what += f"at least {workload.steps} timed updates after {workload.warm_up}"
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
            groups.setdefault(f"On {_where(run.link, results)}", []).append(run)
    return groups


def reference_of(results: Results) -> RunResult | None:
    return next((run for run in results.runs if run.backend == "local" and not run.error), None)


def choices(results: Results, link: Link) -> list[RunResult]:
    """The settings that a user would choose from, with one process among them.

    Where ranks can meet in shared memory, nobody would send the same sums through an engine.
    Whoever asks for batch norm across ranks chooses among the runs that have it.
    """
    runs = [r for r in results.runs if r.link == link and r.backend != "local" and not r.error]
    shared = {run.workers for run in runs if run.shared_memory}
    runs = [
        run
        for run in runs
        if run.stock or run.shared_memory or run.mode != "sync" or run.workers not in shared
    ]
    if any(run.sync_batch_norm for run in runs):
        runs = [run for run in runs if run.sync_batch_norm or run.workers == 1]
    reference = reference_of(results)
    return [run for run in filter(None, [reference, *runs]) if not _points_lost(run, reference)]


def judge(results: Results) -> list[Verdict]:
    return [
        _verdict(title, runs, ranked, results)
        for title, runs in by_link(results).items()
        if (ranked := sorted(choices(results, runs[0].link), key=speed, reverse=True))
    ]


def where_sync_gives_way(results: Results) -> list[str]:
    """A line for each link, if other modes have run beside synchronous training on several."""
    lines = []
    for title, runs in by_link(results).items():
        ranked = sorted((run for run in runs if run.workers > 1), key=speed, reverse=True)
        exact = next((run for run in ranked if run.is_exact), None)
        others = {run.mode: run for run in reversed(ranked) if not run.is_exact}
        if exact and others:
            faster = [
                r for r in others.values() if speed(r) > speed(exact) and not is_tie(r, exact)
            ]
            faster.sort(key=speed, reverse=True)
            gains = ", ".join(f"{run.mode} ({_ratio(run, exact):.2f} times)" for run in faster)
            outcome = f"it gives way to {gains}" if gains else "no other mode is clearly faster"
            lines.append(f"{title}, {outcome}.")
    return lines if len(lines) > 1 else []


def _verdict(
    title: str, runs: list[RunResult], ranked: list[RunResult], results: Results
) -> Verdict:
    leader = ranked[0]
    tied = [run for run in ranked if run is leader or is_tie(leader, run)]
    advised = min(tied, key=_complexity)
    findings: dict[str, str | None]
    if doubt := _doubt(tied):
        # Without a winner, the command is the one that the user would have typed anyway.
        advised = min(tied, key=lambda run: (run.workers == 1, _complexity(run)))
        findings = {"No winner": f"{doubt} The command below is only the simplest candidate."}
    else:
        findings = {"Fastest": _fastest(advised, tied, ranked)}
        findings |= _explanation(advised, ranked, results)
        findings["Accuracy"] = _accuracy(advised, runs, reference_of(results))
        findings["Batch norm"] = _batch_norm(runs)
    mend = "Mend the mistakes above: `hvdgluon check --patch FILE` writes the cures that it finds."
    first = [mend if results.check and results.check.findings else None, edit_for(advised, results)]
    findings["First"] = " ".join(filter(None, first))
    told = {heading: text for heading, text in findings.items() if text}
    return Verdict(title, told, command_for(advised, results))


def _complexity(run: RunResult) -> tuple:
    processes = run.workers + run.servers
    return (
        not run.is_exact,
        processes,
        run.backend != "local",
        run.stock,
        run.mode != "sync",
        run.name,
    )


def _doubt(tied: Sequence[RunResult]) -> str | None:
    """A tie between runs that are far apart shows unsteady timing, not equal speed."""
    if any(run.disturbed_turns and not run.samples_per_second_range for run in tied):
        return (
            "Other programs took the cores during too many turns. End them, or raise --budget, and "
            "compare again."
        )
    if not all(run.samples_per_second_range for run in tied):
        return "Too few turns were timed."
    if (gap := _ratio(tied[0], tied[-1])) >= _LOOSE_TIE:
        return (
            f"The timing is so unsteady that it hides a factor of {gap:.1f}, between "
            f"{_names(tied)}. Raise --budget, or use a quieter machine, and compare again with "
            "--fresh."
        )
    return None


def _fastest(advised: RunResult, tied: Sequence[RunResult], ranked: Sequence[RunResult]) -> str:
    text = f"{_name(advised)}, at {speed(advised):,.0f} samples a second."
    if others := [run for run in tied if run is not advised]:
        text = f"A tie between {_names(tied)}. The simplest is {text}"
    rivals = {
        "one process alone": [run for run in ranked if run.workers == 1],
        "the fastest stock trainer": [run for run in ranked if run.stock and run.workers > 1],
    }
    if advised.workers == 1:
        rivals = {"the fastest job of several": [run for run in ranked if run.workers > 1]}
    beaten = (
        f"{_ratio(advised, runs[0]):.2f} times as fast as {name}"
        for name, runs in rivals.items()
        if runs and runs[0] not in (advised, *others) and not is_tie(advised, runs[0])
    )
    return f"{text} That is {claims}." if (claims := ", and ".join(beaten)) else text


def _explanation(
    advised: RunResult, ranked: Sequence[RunResult], results: Results
) -> dict[str, str | None]:
    if not (several := [run for run in ranked if run.workers > 1]):
        return {"Change": "Give --workers 2 or more, to see what distributing gains."}
    explained = advised if advised.workers > 1 else several[0]
    findings: dict[str, str | None] = {}
    if bottleneck := find_bottleneck(explained, results):
        whose = "" if explained is advised else f" That is for {explained.name}."
        findings["Bottleneck"] = f"{bottleneck.name.capitalize()}. {bottleneck.evidence}.{whose}"
        findings["Change"] = bottleneck.cure
        if explained is not advised and bottleneck.name == COMPUTE:
            findings["Change"] = "One process keeps these cores as busy. Workers need more of them."
    if explained is advised:
        findings |= {
            "Engine": _engine(advised, several, results),
            "Servers": _servers(advised, several),
        }
    return findings


def _engine(advised: RunResult, ranked: Sequence[RunResult], results: Results) -> str | None:
    if advised.shared_memory and len(results.hosts) < 2:
        return "The ranks meet in shared memory, so the engine hardly matters and needs no server."
    names = {"horovod": "Horovod", "kvstore": "the kvstore"}
    alike = (r for r in ranked if (r.mode, r.workers) == (advised.mode, advised.workers))
    other = next((run for run in alike if run.backend != advised.backend), None)
    if not other or not {advised.backend, other.backend} <= names.keys():
        return None
    if is_tie(advised, other) or speed(other) > speed(advised):
        return (
            "The two engines tie" + ", and Horovod needs no servers" * (not advised.servers) + "."
        )
    ratio, (own, theirs) = _ratio(advised, other), (names[r.backend] for r in (advised, other))
    return f"With {advised.workers} workers, {own} is {ratio:.2f} times as fast as {theirs}."


def _servers(advised: RunResult, ranked: Sequence[RunResult]) -> str | None:
    alike = [
        run for run in ranked if (run.family, run.workers) == (advised.family, advised.workers)
    ]
    if len(alike) < 2:
        return None
    fewest, text = (
        min(alike, key=lambda run: run.servers),
        f"Use {counted(advised.servers, 'server')}.",
    )
    if not is_tie(advised, fewest):
        text += f" That is {_ratio(advised, fewest):.2f} times as fast as {fewest.servers}."
    return text + " More are not clearly faster." * any(r.servers > advised.servers for r in alike)


def _accuracy(advised: RunResult, runs: Sequence[RunResult], alone: RunResult | None) -> str | None:
    if not advised.is_exact and advised.accuracy is None:
        return f"{advised.name} takes other steps than one process. Its accuracy was not measured."
    fastest = max(runs, key=speed)
    if speed(fastest) > speed(advised) and (points := _points_lost(fastest, alone)):
        return f"{fastest.name} is left out: it ends {points:.1f} points below one process."
    return None


def _points_lost(run: RunResult, reference: RunResult | None) -> float:
    """Zero if they are too few to matter."""
    lost = ((reference and reference.accuracy) or 0) - (run.accuracy or 0)
    return 100 * lost if lost > _ACCURACY_LOSS else 0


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


def _where(link: Link, results: Results) -> str:
    if not (texts := link.texts):
        return "your hosts" if results.hosts else "one host"
    others = ", ".join(f"{text} of {name}" for name, text in texts.items() if name != "bandwidth")
    return f"{texts.get('bandwidth', '')} links{' with ' * bool(others)}{others}".strip()


def _name(run: RunResult) -> str:
    return "one process" if run.backend == "local" else run.name


def _names(runs: Sequence[RunResult]) -> str:
    names = [_name(run) for run in runs[:_NAMED_TIES]]
    names += [f"{len(runs) - _NAMED_TIES} more"] * (len(runs) > _NAMED_TIES)
    return f"{', '.join(names[:-1])} and {names[-1]}"


def _ratio(one: RunResult, other: RunResult) -> float:
    return speed(one) / speed(other)
