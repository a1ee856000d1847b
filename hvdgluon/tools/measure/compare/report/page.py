"""The report's HTML. Every text passes through `_tag`, which escapes it."""

import base64
from collections.abc import Callable, Iterator
from functools import partial
from html import escape
from importlib.resources import files
from pathlib import Path

from matplotlib.figure import Figure

from hvdgluon.tools import plotting
from hvdgluon.tools.measure.compare.report import bars, curves
from hvdgluon.tools.measure.compare.results import Results
from hvdgluon.tools.measure.compare.table import table_rows
from hvdgluon.tools.measure.compare.verdict import (
    by_link,
    describe_workload,
    judge,
    reference_of,
    where_sync_gives_way,
)
from hvdgluon.tools.outputs import write_whole

_FIGURES: dict[str, tuple[Callable[..., Figure | None], str]] = {
    "Throughput": (
        bars.throughput,
        "The median over a run's turns, with the range in which it lies. Runs whose ranges "
        "overlap, or that differ by under 5%, are a tie.",
    ),
    "Scaling": (
        curves.scaling,
        "At 100%, each worker is as fast as in the smallest job of its line. Each point has the "
        "best of its server counts.",
    ),
    "Where a step's time goes": (
        bars.time_spent,
        "Rank 0's parts, in steps that finished each before the next began. The mark is the time "
        "of a normal step, in which they can overlap.",
    ),
    "Bytes on the wire, and load per server": (
        bars.traffic,
        "TCP payload for one global batch, as the kernel counted it. Each server has its own bar.",
    ),
    "Loss and accuracy": (
        curves.learning,
        "For each kind of run at its largest size. Runs that take the "
        "reference's steps hide each other on the left.",
    ),
    "Staleness": (curves.staleness, "How old gradients were when they reached the shared weights."),
    "Distance from the reference": (
        bars.distance,
        "After {steps} global batches. Left of the dotted line it is float32 rounding, which ReLU "
        "and pooling can magnify for all trainers alike. "
        "Compressed, asynchronous and elastic runs take other steps by design.",
    ),
}
_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"


def write_report(results: Results, path: Path) -> None:
    lines = [
        '<!DOCTYPE html><html lang="en"><head><meta charset="utf-8">',
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        '<link rel="icon" href="data:,">',
        _tag("title", f"hvdgluon compare: {results.workload.title}"),
        f"<style>{files(__package__).joinpath('style.css').read_text()}</style></head><body>",
        _tag("h1", "Which engine, and how many servers?"),
        _tag("p", describe_workload(results), "quiet"),
        *_check(results),
        *_verdict(results),
        *_figures(results),
        *_table(results),
        "</body></html>\n",
    ]
    write_whole("\n".join(lines).encode(errors="replace"), path, option="--out")


def _check(results: Results) -> Iterator[str]:
    if results.check:
        yield f'<section id="check">{_tag("h2", "Is the script distributed correctly?")}'
        summary, *details = results.check.paragraphs()
        yield _tag("p", summary, "warning" if results.check.findings else None)
        yield from (_tag("pre", paragraph) for paragraph in details)
        yield "</section>"


def _verdict(results: Results) -> Iterator[str]:
    yield '<section id="verdict">'
    verdicts = judge(results)
    for verdict in verdicts:
        yield f'<div class="verdict">{_tag("h2", verdict.title)}<dl>'
        yield from (_tag("dt", name) + _tag("dd", text) for name, text in verdict.findings.items())
        yield f"</dl>{_tag('pre', verdict.command)}</div>"
    if overview := where_sync_gives_way(results):
        yield _tag("h2", "Synchronous training")
        yield from (_tag("p", line) for line in overview)
    warnings = list(results.notes)
    if not verdicts:
        warnings.append("No distributed run has ended well, so there is no verdict.")
    if results.unfinished:
        warnings.append(
            f"Unfinished: the verdict lacks {results.unfinished} of the runs. "
            "The same command, without --fresh, goes on."
        )
    if failed := [run.name for run in results.runs if run.error]:
        warnings.append(f"Failed, with the reasons at the end: {', '.join(failed)}.")
    yield from (_tag("p", warning, "warning") for warning in warnings)
    yield "</section>"


def _figures(results: Results) -> Iterator[str]:
    groups, reference = by_link(results), reference_of(results)
    for heading, (draw, caption) in _FIGURES.items():
        draw = partial(draw, results=results) if draw is bars.time_spent else draw
        images = []
        for title, runs in groups.items():
            with plotting.style():
                if not (figure := draw([reference, *runs] if reference else runs)):
                    continue
                data = base64.b64encode(plotting.as_svg(figure)).decode()
            alt = escape(f"{heading}. {title}.")
            images += [_tag("h3", title)] * (len(groups) > 1)
            images.append(
                f'<figure><img alt="{alt}" src="data:image/svg+xml;base64,{data}"></figure>'
            )
        if images:
            explained = _tag("p", caption.format(steps=results.checked_steps), "quiet")
            yield from ("<section>", _tag("h2", heading), explained, *images, "</section>")


def _table(results: Results) -> Iterator[str]:
    yield f"<section>{_tag('h2', 'All runs')}<figure><table>"
    for number, row in enumerate(table_rows(results)):
        yield f"<tr>{''.join(_tag('td' if number else 'th', cell) for cell in row)}</tr>"
    yield "</table></figure>"
    if results.script and results.script.counting:
        yield _tag("p", f"Samples: {results.script.counting}.", "quiet")
    for run in results.runs:
        if run.error:
            yield _tag("h3", f"{run.name} failed") + _tag("pre", run.error)
    yield "</section>"


def _tag(name: str, text: str, kind: str | None = None) -> str:
    attributes = f' class="{kind}"' if kind else ""
    return f"<{name}{attributes}>{escape(text)}</{name}>"
