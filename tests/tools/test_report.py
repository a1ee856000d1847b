"""The verdict on made-up results, and the page in a real browser."""

import json
import os
import re
import shutil
import subprocess
from dataclasses import replace
from html import unescape

import needs
import pytest
from paths import SAMPLES

from hvdgluon.tools.measure.compare.report import bars, write_report
from hvdgluon.tools.measure.compare.results import Results, RunResult, read_results
from hvdgluon.tools.measure.compare.settings import Script, Training
from hvdgluon.tools.measure.compare.verdict import judge, where_sync_gives_way

TRAINING = Training("mlp", "digits", 1, 64, 0.03, 0)
MARKUP = '<img src=x onerror="document.title=1">$\\frac{</pre>&amp;{0}'

# The page allows no script, so a frame around it does the looking.
FRAME = """<iframe src="report.html" width="{width}" height="900"></iframe><pre></pre><script>
onload = () => {{
  const page = frames[0].document, texts = s => [...page.querySelectorAll(s)].map(e => e.innerText);
  document.querySelector("pre").textContent = JSON.stringify({{
    title: page.title, headings: texts("h2"), verdict: texts("#verdict")[0], errors: texts("pre"),
    top: page.querySelector("#verdict").offsetTop, rows: texts("tr").length,
    images: [...page.images].map(image => image.naturalWidth),
    loaded: frames[0].performance.getEntriesByType("resource").map(entry => entry.name),
    overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
  }});
}};</script>"""


def run(name, speed, *, spread=0.01, compute=1, **fields):
    step = 64_000 / speed
    backend = "local" if name == "reference" else "kvstore" if "kvstore" in name else "horovod"
    defaults = {
        "stock": not name.startswith("hvdgluon"),
        "workers": 1 if name == "reference" else 2,
        "servers": int(backend == "kvstore"),
        "accuracy": 0.98,
        "samples_per_second_range": [speed * (1 - spread), speed * (1 + spread)],
        "time_ms": {"compute": compute, "communicate": step - compute},
    }
    return RunResult(name, backend, step_ms=step, samples_per_second=speed, **defaults | fields)


def verdict_of(*runs, training=TRAINING, **fields):
    (verdict,) = judge(Results(training, 1000, 2, 1, 10, runs=list(runs), **fields))
    return verdict


def findings(*runs, **fields):
    return verdict_of(*runs, **fields).findings


@pytest.mark.parametrize(
    ("speed", "spread", "heading", "words", "flags"),
    [
        (1500, 0.01, "Engine", "the kvstore is 1.50 times as fast", "--backend kvstore -s 1 "),
        (1040, 0, "Fastest", "The simplest is hvdgluon-horovod", ""),
        (1500, 0.4, "No winner", "hides a factor of 1.5", ""),
    ],
)
def test_only_a_difference_beyond_noise_decides(speed, spread, heading, words, flags):
    runs = run("hvdgluon-horovod", 1000), run("hvdgluon-kvstore", speed, spread=spread)
    verdict = verdict_of(*runs, hosts=["a", "b"], host_options=["-H", "my hosts"])
    assert words in verdict.findings[heading]
    assert verdict.command == f"hvdgluon run -n 2 {flags}-H 'my hosts' -- python train.py"


def test_a_busy_machine_gets_no_ratio_and_no_advice():
    disturbed = {"samples_per_second_range": None, "disturbed_turns": [1] * 9}
    found = findings(run("reference", 100, **disturbed), run("hvdgluon-shared", 1400))
    assert list(found) == ["No winner"]
    assert "Other programs took the cores" in found["No winner"]


def test_on_one_host_no_engine_is_set_against_the_other_without_shared_memory():
    runs = run("hvdgluon-horovod", 1000), run("hvdgluon-kvstore", 2310)
    verdict = verdict_of(*runs, run("hvdgluon-shared", 2300, shared_memory=True))
    assert "kvstore" not in str(verdict)
    assert verdict.command == "hvdgluon run -n 2 -- python train.py"


def test_it_says_when_one_process_is_faster_and_advises_no_more_workers():
    verdict = verdict_of(run("reference", 3000), run("hvdgluon-horovod", 1000, compute=50))
    assert "one process, at 3,000 samples a second. That is 3.00" in verdict.findings["Fastest"]
    assert "Add workers" not in verdict.findings["Change"]
    assert verdict.command == "hvdgluon run -n 1 -- python train.py"


@pytest.mark.parametrize(
    ("written_for", "name", "fields", "flags"),
    [
        ("one process", "hvdgluon-shared", {"shared_memory": True}, "--drop-in"),
        ("kvstore", "stock-kvstore", {}, "--backend kvstore -s 1 --stock-servers"),
        ("horovod", "hvdgluon-horovod", {"latency": 0.02}, "--drop-in --latency 20ms"),
    ],
)
def test_the_command_runs_the_script_as_the_winner_did(written_for, name, fields, flags):
    script = Script(["python", "a b.py"], written_for=written_for)
    verdict = verdict_of(run(name, 1000, **fields), training=None, script=script)
    assert verdict.command == f"hvdgluon run -n 2 {flags} -- python 'a b.py'"


def test_it_shows_on_which_links_synchronous_training_gives_way():
    speeds = {0.001: (1000, 1010), 0.05: (100, 400)}
    runs = [
        run(f"hvdgluon-{mode}", speed, mode=mode, latency=latency)
        for latency, pair in speeds.items()
        for mode, speed in zip(("sync", "easgd"), pair, strict=True)
    ]
    results = Results(TRAINING, 1000, 2, 1, 10, runs=runs)
    assert where_sync_gives_way(results) == [
        "On links with 1ms of latency, no other mode is clearly faster.",
        "On links with 50ms of latency, it gives way to easgd (4.00 times).",
    ]
    assert "hg.ElasticTrainer" in judge(results)[1].findings["First"]


def test_jobs_of_one_say_nothing_of_engines():
    found = findings(*(run(f"hvdgluon-{name}", 1000, workers=1) for name in ("horovod", "kvstore")))
    assert "Engine" not in found


def test_the_cost_of_batch_norm_across_ranks_is_given():
    twin = run("hvdgluon-horovod-syncbn", 500, sync_batch_norm=True)
    assert "2.00 times as long" in findings(run("hvdgluon-horovod", 1000), twin)["Batch norm"]


LINK = {"bandwidth": 8e6, "bytes_sent": 25_000, "bytes_received": 25_000}


@pytest.mark.parametrize(
    ("fields", "straggler", "bottleneck", "cure"),
    [
        ({"compute": 50}, 1, "Compute", "Add workers"),
        ({"time_ms": {"compute": 10, "wait": 40}}, 5, "The straggler", "async"),
        ({"compute": 10, "mode": "async"}, 5, "The engine", "raise the batch size."),
        ({"workers": 4}, 1, "The cores", "more cores"),
        ({"stock": True}, 1, "The engine", "raise the batch size."),
        ({"latency": 0.01}, 1, "The latency", "accumulate="),
        (LINK | {"server_bytes": [50_000, 0], "servers": 2}, 1, "The server link", "unevenly"),
        (LINK | {"server_bytes": [50_000]}, 1, "The server link", "more --servers"),
        (LINK | {"bytes_sent": 50_000, "server_bytes": [50_100] * 2}, 1, "The worker link", "less"),
    ],
)
def test_the_bottleneck_and_its_cure(fields, straggler, bottleneck, cure):
    training = replace(TRAINING, straggler=straggler)
    found = findings(run("hvdgluon-kvstore", 1000, **fields), training=training)
    assert found["Bottleneck"].startswith(f"{bottleneck}.")
    assert cure in found["Change"]


@pytest.mark.parametrize(
    ("speeds", "advice"),
    [
        ((1000, 2000, 2020), "Use 2 servers. That is 2.00 times as fast as 1. More are not"),
        ((1000, 1020, 900), "Use 1 server. More are not"),
    ],
)
def test_the_fewest_servers_that_tie_with_the_best(speeds, advice):
    runs = [run(f"hvdgluon-kvstore s{n}", speed, servers=n) for n, speed in enumerate(speeds, 1)]
    assert advice in findings(*runs)["Servers"]


@pytest.mark.parametrize(
    ("part", "name"),
    [("data", "the data loader"), ("wait", "the other ranks"), ("other", "the rest of the script")],
)
def test_the_verdict_names_the_largest_part_of_the_chart(part, name):
    measured = run("hvdgluon-horovod", 1000, time_ms={"compute": 24, part: 40})
    assert findings(measured)["Bottleneck"].startswith(f"{name.capitalize()}.")
    chart = bars.time_spent([measured], Results(TRAINING, 1000, 2, 1, 10)).axes[0]
    assert max(chart.containers, key=lambda bars: bars[0].get_width()).get_label() == name


def test_figures_with_nothing_to_show_are_left_out(tmp_path):
    write_report(read_results(SAMPLES / "results-1-script.json"), tmp_path / "report.html")
    assert re.findall("<h2>(.*?)</h2>", unescape((tmp_path / "report.html").read_text())) == [
        "Is the script distributed correctly?",
        "On one host",
        "Throughput",
        "Where a step's time goes",
        "Bytes on the wire, and load per server",
        "All runs",
    ]


def test_speed_that_costs_accuracy_is_named():
    lossy = run("hvdgluon-horovod-2bit", 9000, mode="2bit", accuracy=0.9)
    found = findings(run("reference", 100), lossy, run("hvdgluon-horovod", 1000))
    assert "2bit is left out: it ends 8.0 points below" in found["Accuracy"]
    assert found["Fastest"].startswith("hvdgluon-horovod,")


def in_chromium(results, folder, width=1100):
    if not (browser := shutil.which("chromium") or shutil.which("chromium-browser")):
        needs.missing("Looking at the report needs Chromium: apt-get install chromium")
    write_report(results, folder / "report.html")
    (folder / "frame.html").write_text(FRAME.format(width=width))
    options = """--headless --disable-gpu --disable-quic --no-first-run --disable-sync
        --disable-background-networking --disable-component-update --allow-file-access-from-files"""
    command = [browser, *options.split(), f"--user-data-dir={folder / 'profile'}"]
    command += ["--host-resolver-rules=MAP * ~NOTFOUND", *["--no-sandbox"] * (os.geteuid() == 0)]
    command += ["--dump-dom", (folder / "frame.html").as_uri()]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True)
    return json.loads(unescape(re.search(r"<pre>(.*)</pre><script>", done.stdout, re.DOTALL)[1]))


@pytest.mark.system
def test_a_full_report_opens_with_the_verdict_and_draws_every_figure(tmp_path):
    results = read_results(SAMPLES / "results-1-sweep.json")
    page = in_chromium(results, tmp_path)
    assert page["top"] < 200
    for words in ("hvdgluon run -n", "Ranks outnumber cores"):
        assert words in page["verdict"]
    assert page["headings"][-8:] == [
        "Throughput",
        "Scaling",
        "Where a step's time goes",
        "Bytes on the wire, and load per server",
        "Loss and accuracy",
        "Staleness",
        "Distance from the reference",
        "All runs",
    ]
    assert len(page["images"]) == 7
    assert min(page["images"]) > 500
    assert (page["rows"], page["loaded"], page["overflow"]) == (1 + len(results.runs), [], 0)


@pytest.mark.system
def test_users_text_stays_text_on_a_narrow_page(tmp_path):
    results = read_results(SAMPLES / "results-1.json")
    results.training = replace(results.training, model=MARKUP)
    results.runs[1] = replace(results.runs[1], name=MARKUP)
    results.runs[2] = replace(results.runs[2], error=MARKUP)
    page = in_chromium(results, tmp_path, width=380)
    assert MARKUP in page["title"]
    assert page["errors"][-1] == MARKUP
    assert min(page["images"]) > 0
    assert (page["loaded"], page["overflow"]) == ([], 0)


def test_a_report_without_a_distributed_run_says_so(tmp_path):
    results = Results(TRAINING, 1000, 2, 1, 10, unfinished=3, runs=[run("reference", 100)])
    write_report(results, tmp_path / "report.html")
    assert re.search(
        r"no verdict.*\n.*Unfinished: the verdict lacks 3", (tmp_path / "report.html").read_text()
    )
