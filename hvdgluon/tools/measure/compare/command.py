"""The `hvdgluon run` command that trains as a run did."""

import shlex

from hvdgluon.tools.measure.compare.results import Results, RunResult
from hvdgluon.tools.measure.contenders import COMPRESSIONS

_EDITS = {
    "server-update": "pass update_on_kvstore=True to hg.Trainer",
    **{mode: f'pass compression="{mode}" to hg.Trainer' for mode in COMPRESSIONS},
    "async": 'call hg.init(kvstore="dist_async") and use hg.AsyncTrainer',
    "easgd": 'call hg.init(kvstore="dist_async") and use hg.ElasticTrainer',
    "redis": "start `hvdgluon serve` and use hg.AsyncTrainer(store=URL)",
}


def edit_for(run: RunResult, results: Results) -> str | None:
    """What the comparison did to the script's trainer, and its user would have to do."""
    is_scripts_own = results.script is not None and results.script.mode == run.mode
    edits = [] if is_scripts_own or run.mode not in _EDITS else [_EDITS[run.mode]]
    edits += ["call hg.sync_batch_norm(net)"] * run.sync_batch_norm
    return f"In the script, {' and '.join(edits)}." if edits else None


def command_for(run: RunResult, results: Results) -> str:
    script, words = results.script, ["hvdgluon", "run", "-n", str(run.workers)]
    if run.backend in ("kvstore", "redis"):
        words += ["--backend", "kvstore", "-s", str(run.servers)]
        words += ["--stock-servers"] * run.stock
    if script and script.written_for != "hvdgluon":
        is_plain = script.written_for == "one process"
        words += ["--drop-in"] * (not run.stock or (run.backend == "local" and not is_plain))
    for name, text in run.link.texts.items():
        words += [f"--{name}", text]
    if not (run.stock or run.shared_memory or run.link.texts or results.hosts):
        words += ["--env", "HVDGLUON_SHARED_MEMORY=0"] * run.is_synchronous
    program = script.command if script else ["python", "train.py"]
    return shlex.join([*words, *results.host_options, "--", *program])
