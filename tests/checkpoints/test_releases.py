"""What each release has stored opens whole. tests/stored_run.py made the samples."""

import json
import subprocess

import numpy as np
import pytest
import scripts
import stored_run
from paths import SAMPLES

import hvdgluon as hg

RELEASES = ["53bb248", "45790d6"]
RUNS = {"plain": {}, "compressed": stored_run.COMPRESSED}


def resume_all():
    results = {}
    for release in RELEASES:
        for name, options in RUNS.items():
            parts = stored_run.build(**options)
            assert hg.load_checkpoint(SAMPLES / release / name, *parts) == {"step": 7}
            results[release, name] = stored_run.train(*parts)
    return results


def test_checkpoints_end_where_their_own_release_ended():
    for results in hg.spawn(resume_all, 2, timeout=90):
        for (release, name), ours in results.items():
            expected = np.load(SAMPLES / release / f"{name}-final-weights.npy")
            np.testing.assert_allclose(ours, expected, atol=1e-5, err_msg=f"{release} {name}")


@pytest.mark.parametrize("release", RELEASES)
def test_a_longer_schedule_holds_over_an_old_checkpoint(release):
    net, trainer, loader = stored_run.build(max_update=6)
    hg.load_checkpoint(SAMPLES / release / "plain", net, trainer, loader)
    assert trainer.learning_rate == pytest.approx(0.05)


@pytest.mark.parametrize("release", RELEASES)
def test_states_files_keep_every_array(release, tmp_path):
    _, trainer, _ = stored_run.build()
    trainer.load_states(SAMPLES / release / "plain.states")
    trainer.save_states(tmp_path / "again")
    old, new = np.load(SAMPLES / release / "plain.states"), np.load(tmp_path / "again")
    arrays = set(old.files) - {"manifest.json"}
    assert (len(arrays), trainer.optimizer.num_update) == (7, 3)
    assert all(old[name].any() and np.array_equal(old[name], new[name]) for name in arrays)


def keys_of(value, path=""):
    if isinstance(value, list):
        return {key for item in value for key in keys_of(item, path)}
    items = value.items() if isinstance(value, dict) else ()
    return {path} | {key for name, item in items for key in keys_of(item, f"{path}/{name}")}


def printed(*words, **options):
    return json.loads(subprocess.run(["hvdgluon", *words], capture_output=True, **options).stdout)


@pytest.mark.parametrize("release", RELEASES)
def test_plan_still_prints_every_key(release):
    sizes = ["--params", "25M", "--step-time", "1s", "--workers", "4", "--bandwidth", "1Gbit"]
    sample = json.loads((SAMPLES / release / "plan.json").read_text())
    assert keys_of(sample) <= keys_of(printed("plan", *sizes, "--json"))


@pytest.mark.system
def test_check_still_prints_every_key(tmp_path):
    scripts.write(tmp_path, "horovod", count="len(x) * size")
    sample = json.loads((SAMPLES / "45790d6" / "check.json").read_text())
    now = printed("check", "--json", "--", "python", "train.py", cwd=tmp_path)
    assert keys_of(sample) <= keys_of(now)
