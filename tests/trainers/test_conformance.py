"""The promise: every engine and path takes the steps of one process running gluon.Trainer.

Starting a job costs seconds, so each setting runs all cases in one job.
"""

import functools
import gc
import tempfile
import traceback
from dataclasses import dataclass, field

import numpy as np
import pytest
from conformance import (  # noqa: F401 (importing registers the cases)
    batch_norm,
    checkpoints,
    compression,
    defaults,
    disagreements,
    loops,
    models,
    optimizers,
    overlap,
    programs,
    resumes,
    sequences,
    skips,
    sparse,
    states,
)
from conformance.world import CHECKS, PARITY, World, mlp
from needs import need_lab

from hvdgluon.comm.job import current_group
from hvdgluon.launch.spawn import COMMAND, call_on_ranks
from hvdgluon.launch.spec import JobSpec
from hvdgluon.tensors.batch_norm import MEETING


@dataclass
class Setting:
    backend: str
    workers: int
    path: str
    """What trainer.stats must name for plain SGD."""
    servers: int | None = None
    options: dict = field(default_factory=dict)
    env: dict = field(default_factory=dict)
    stock_servers: bool = False
    lab_hosts: tuple[int, ...] = ()
    all_cases: bool = False


ENGINE = {"HVDGLUON_SHARED_MEMORY": "0"}
PLAIN = {"HVDGLUON_FUSED": "0"}
BLOCKING, QUEUED = {"HVDGLUON_OVERLAP": "0"}, {"HVDGLUON_OVERLAP": "1"}
PINNED, DIRECT = {"HVDGLUON_CPU_AS_DEVICE": "pinned"}, {"HVDGLUON_CPU_AS_DEVICE": "direct"}
ON_SERVERS = {"update_on_kvstore": True}
SERVERS = "kvstore-servers+fused"
# Every case runs on each path once. The other sizes run the cases that depend on the size.
SETTINGS = {
    "alone": Setting("local", 1, "local+fused", all_cases=True),
    "alone-device": Setting("local", 1, "local+device", env=PINNED | QUEUED, all_cases=True),
    "shared-2": Setting("kvstore", 2, "shared-memory+fused", env=QUEUED),
    "shared-2-device": Setting("horovod", 2, "shared-memory+device", env=PINNED | QUEUED),
    "shared-3": Setting("horovod", 3, "shared-memory+fused", env=BLOCKING, all_cases=True),
    "shared-4-plain": Setting("kvstore", 4, "shared-memory+device", env=PLAIN | QUEUED),
    "horovod-1": Setting("horovod", 1, "local+fused", env=QUEUED),
    "horovod-2": Setting("horovod", 2, "horovod+fused", env=ENGINE | QUEUED, all_cases=True),
    "horovod-2-direct": Setting("horovod", 2, "horovod+direct+device", env=DIRECT | QUEUED),
    "horovod-3-plain": Setting("horovod", 3, "horovod+device", env=ENGINE | PLAIN),
    "horovod-4": Setting("horovod", 4, "horovod+fused", env=ENGINE | BLOCKING),
    "horovod-two-hosts": Setting(
        "horovod", 3, "shared-memory+horovod+device", env=PLAIN | QUEUED, lab_hosts=(2, 1)
    ),
    "kvstore-1-plain": Setting("kvstore", 1, "local+device", env=PLAIN),
    "kvstore-2-stock": Setting(
        "kvstore", 2, "kvstore+fused", env=ENGINE | QUEUED, stock_servers=True
    ),
    "kvstore-2-device": Setting(
        "kvstore", 2, "kvstore+device", env=ENGINE | PINNED | QUEUED, all_cases=True
    ),
    "kvstore-3": Setting("kvstore", 3, "kvstore+fused", 2, env=ENGINE | BLOCKING, all_cases=True),
    "kvstore-two-hosts": Setting(
        "kvstore", 3, "shared-memory+kvstore+fused", 2, env=QUEUED, lab_hosts=(1, 2), all_cases=True
    ),
    "on-servers-1": Setting("kvstore", 1, SERVERS, 1, ON_SERVERS),
    "on-servers-2": Setting("kvstore", 2, SERVERS, 2, ON_SERVERS, ENGINE | QUEUED, all_cases=True),
    "on-servers-3-plain": Setting("kvstore", 3, "kvstore-servers", 3, ON_SERVERS, PLAIN | QUEUED),
}
IN_THE_QUICK_TESTS = ("alone", "horovod-2", "kvstore-3")
AT_EVERY_SIZE = {
    *("uneven_batches", "smaller_last_batch", "horovod_convention", "kvstore_convention"),
    *("parameters_as_a_list", "rates_and_multipliers_change_adam", "allreduce_then_update"),
    *("load_states_adam", "broadcast_optimizer_state_nadam", "accumulate_and_flush", "clip_norm"),
    *("load_states_on_one_rank_alone_is_caught", "non_finite_step_is_skipped", "stale_gradients"),
    *("join", "join_follows_active_ranks", "sparse_embedding_adam", "job_calls"),
    *("fp16_keeps_large_and_tiny_gradients", "powersgd_trains_past_a_nan"),
    *("checkpoint", "random_programs", "random_loops", *defaults.NAMES),
    *("sparse_weight_adam", "sparse_weight_checkpoint", "queued_skip_and_edits_adam"),
    *("queued_skip_and_edits_clipped", "copies_and_waits_of_a_step_on_a_device"),
    *("queued_skip_and_edits_own", "queued_sum_clip_and_update"),
    "queued_step_after_a_failed_operator_changes_nothing",
    *("deferred_shapes_give_the_right_first_step", "batch_norm_in_resnet20"),
    "batch_norm_runs_in_c_with_one_exchange_each_way",
    "batch_norm_keeps_the_variance_when_the_first_value_is_an_outlier",
}


def cases_of(setting):
    cases = PARITY | CHECKS
    assert AT_EVERY_SIZE.issubset(cases)
    return {
        name: case
        for name, (case, applies, _) in cases.items()
        if applies(setting) and (setting.all_cases or name in AT_EVERY_SIZE)
    }


def run_cases(setting, folder):
    gc.freeze()  # many cases collect garbage or search for blocks, and need not walk the imports
    world = World(setting.workers, folder, setting.options)
    outcomes = {"stats": world.trainer(world.initialize(mlp())).stats}
    for name, case in cases_of(setting).items():
        try:
            outcomes[name] = case(World(setting.workers, folder, setting.options))
        except (Exception, pytest.fail.Exception):
            outcomes[name] = traceback.format_exc()
        while not _meets_the_other_ranks():
            pass
        if MEETING.passes:  # until they are collected, a step waits for backward
            gc.collect()
    return outcomes


def _meets_the_other_ranks():
    """After a failure on some ranks, the others' calls fail until all have reached this one."""
    try:
        current_group().barrier("end of case")
    except RuntimeError as error:
        if "different collective calls" not in str(error):
            raise
        return False
    return True


@functools.cache
def job_outcomes(setting_name):
    setting = SETTINGS[setting_name]
    with tempfile.TemporaryDirectory() as folder:
        try:
            spec = JobSpec(
                COMMAND,
                setting.workers,
                setting.backend,
                setting.servers,
                setting.stock_servers,
                setting.env or {},
                lab_hosts=setting.lab_hosts or None,
            )
            return call_on_ranks(spec, run_cases, (setting, folder), 400)
        except RuntimeError as error:
            return str(error)


def outcomes_of(setting_name, case):
    if SETTINGS[setting_name].lab_hosts:
        need_lab()
    outcomes = job_outcomes(setting_name)
    assert not isinstance(outcomes, str), outcomes
    failures = [f"rank {r}: {o[case]}" for r, o in enumerate(outcomes) if isinstance(o[case], str)]
    assert not failures, "\n".join(failures)
    return [outcome[case] for outcome in outcomes]


@functools.cache
def reference(case, size):
    with tempfile.TemporaryDirectory() as folder:
        world = World(size, folder)
        return PARITY[case][0](world), world.initial


def with_marks(setting_name, *others):
    marks = [pytest.mark.system] * (setting_name not in IN_THE_QUICK_TESTS)
    return pytest.param(
        setting_name, *others, marks=[*marks, pytest.mark.xdist_group(setting_name)]
    )


@pytest.mark.parametrize(
    ("setting", "case"),
    [with_marks(name, case) for name, setting in SETTINGS.items() for case in cases_of(setting)],
)
def test_conformance(setting, case):
    first, *others = outcomes_of(setting, case)
    if case in CHECKS:  # it has asserted on each rank
        return
    expected, initial = reference(case, SETTINGS[setting].workers)
    tolerance = PARITY[case][2]
    for ours, theirs in zip(first, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance)
    for other in others:
        assert all(map(np.array_equal, first, other)), "the ranks' weights differ"
    moved = max(np.abs(after - before).max() for after, before in zip(first, initial, strict=False))
    assert moved > 50 * tolerance


@pytest.mark.parametrize("setting", [with_marks(name) for name in SETTINGS])
def test_the_setting_takes_the_path_that_it_stands_for(setting):
    assert {stats["path"] for stats in outcomes_of(setting, "stats")} == {SETTINGS[setting].path}
